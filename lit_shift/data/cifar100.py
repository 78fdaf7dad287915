"""CIFAR-100 (Krizhevsky, 2009)."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from lit_shift._errors import InputError
from lit_shift._statistics import CIFAR100_MEAN, CIFAR100_STD
from lit_shift.data import folders
from lit_shift.data.augmentation import Policy, checked_policy, checked_scale, training_crop
from lit_shift.data.cifar100_archive import read_archive
from lit_shift.data.module import LoaderName, RecipeDataModule
from lit_shift.data.samples import Split
from lit_shift.data.small_images import SIDE, small_preprocessing
from lit_shift.preprocessing.images import read_exact
from lit_shift.preprocessing.record import Preprocessing
from lit_shift.preprocessing.transforms import Crop

ARCHIVES = [
    f"cifar-100-{kind}{end}" for end in ("", ".tar.gz", ".tar") for kind in ("python", "binary")
]


class CIFAR100DataModule(RecipeDataModule):
    """CIFAR-100 from class folders or from an official archive. Nothing is downloaded.

    It has no validation split, so validation and test both use the test split.

    Args:
        root: A folder with `train/<class>/` and `test/<class>/`; or the official Python or binary
            archive, packed or unpacked; or the folder that holds it; or a prepared folder.
        batch_size: The total over all devices.
        padding: Training crops are taken from the image padded with this many black pixels.
        flip: Whether half the training images are mirrored.
        num_workers: For each device. One core prepares batches far faster than a CPU trains.
        loader: `ffcv`, `torch`, or `auto`, which takes FFCV where it is installed.
        crop_scale: The least and the greatest share of the area that a random-resized crop takes,
            such as `[0.08, 1]`. It replaces the plain random crop.
        augment_policy: torchvision's `rand_augment`, `trivial_augment`, `auto_augment_imagenet` or
            `auto_augment_cifar10`, for the training images.

    Raises:
        ValueError: An option is out of its range. When the data are first read: `root` has none of
            these forms, or a file is damaged.
    """

    kind = "cifar100"
    stored_options = ("root", "batch_size", "padding", "flip", "crop_scale", "augment_policy")
    mean, std = CIFAR100_MEAN, CIFAR100_STD

    def __init__(
        self,
        root: str | Path,
        batch_size: int = 128,
        padding: int = 4,
        flip: bool = True,
        num_workers: int = 0,
        loader: LoaderName = "auto",
        crop_scale: Sequence[float] | None = None,
        augment_policy: Policy | None = None,
    ) -> None:
        super().__init__(root, batch_size, num_workers, loader)
        self.crop_scale = checked_scale(crop_scale)
        self.augment_policy = checked_policy(augment_policy)
        if not 0 <= padding <= 32:
            raise InputError(f"padding must be from 0 to 32, got {padding}")
        self.padding, self.flip = padding, flip

    @cached_property
    def archive(self) -> Path | None:
        root = self.root
        if (root / "test").is_dir():
            return None
        if root.is_file() or (root / "test").is_file() or (root / "test.bin").is_file():
            return root
        for name in ARCHIVES:
            if (root / name).exists():
                return root / name
        raise InputError(
            f"{root} has no test/ with class folders, and no cifar-100-python.tar.gz or "
            "cifar-100-binary.tar.gz, packed or unpacked"
        )

    def class_folder(self) -> Path | None:
        return None if self.archive else self.root / "train"

    def inspect(self) -> dict[str, Any]:
        if self.archive:
            classes = read_archive(self.archive, "test").classes
        else:
            classes = folders.class_names(self.root / "train", self.root / "test")
        return {"classes": classes, "splits": ["train", "val"], "image_size": SIDE}

    def load(self, split: str) -> Split:
        name = "train" if split == "train" else "test"
        if self.archive:
            return read_archive(self.archive, name)
        paths, labels = zip(*folders.labelled_files(self.root / name, self.classes), strict=True)
        images = torch.empty(len(paths), 3, SIDE, SIDE, dtype=torch.uint8)
        colour = self.storage()["colour"]
        for index, path in enumerate(paths):
            images[index] = read_exact(path, SIDE, colour)
        return Split(images, torch.tensor(labels), self.classes)

    def preprocessing(self) -> Preprocessing:
        return small_preprocessing(self.followed, self.mean, self.std)

    def transform(self) -> Crop:
        return training_crop(
            self.preprocessing(), self.padding, self.flip, self.crop_scale, self.augment_policy
        )

    def storage(self) -> dict[str, Any]:
        return {} if self.archive else {"colour": self.preprocessing().colour}

    def sources(self) -> Iterable[Any]:
        if self.archive:
            return [
                self.archive,
                *(sorted(self.archive.iterdir()) if self.archive.is_dir() else []),
            ]
        return [
            self.classes,
            self.storage(),
            *folders.image_files(self.root / "train"),
            *folders.image_files(self.root / "test"),
        ]
