"""CIFAR-100 (Krizhevsky, 2009)."""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lit_shift._errors import InputError
from lit_shift._statistics import CIFAR100_MEAN, CIFAR100_STD
from lit_shift.data import file_index, folders
from lit_shift.data.augmentation import Policy, checked_policy, checked_scale, training_crop
from lit_shift.data.cifar100_archive import read_archive
from lit_shift.data.image_files import ImageFiles
from lit_shift.data.module import LoaderName, RecipeDataModule
from lit_shift.data.samples import Split
from lit_shift.data.small_images import SIDE, small_preprocessing
from lit_shift.preprocessing.images import read_exact
from lit_shift.preprocessing.record import Preprocessing
from lit_shift.preprocessing.transforms import Crop

NAMES = {"train": "train", "val": "test"}
ARCHIVES = [
    f"cifar-100-{kind}{end}" for end in ("", ".tar.gz", ".tar") for kind in ("python", "binary")
]


class CIFAR100DataModule(RecipeDataModule):
    """CIFAR-100 from class folders or from an official archive. Nothing is downloaded.

    It has no validation split, so validation and test both use the whole test split, and the best
    checkpoint is the last.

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
    validates_on_test = count_duplicates = True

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
        self._listings: dict[tuple[str, ...], ImageFiles] = {}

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

    def _files(self, split: str) -> ImageFiles:
        if (key := (split, *self.classes)) not in self._listings:
            files = folders.labelled_files(self.root / NAMES[split], self.classes)
            self._listings[key] = ImageFiles(self.root / NAMES[split], files, self._workers(1))
        return self._listings[key]

    def load(self, split: str) -> Split:
        if self.archive:
            return read_archive(self.archive, NAMES[split])
        files, colour = self._files(split), self.storage()["colour"]
        images = torch.empty(len(files.labels), 3, SIDE, SIDE, dtype=torch.uint8)
        for index in range(len(images)):
            images[index] = read_exact(files.path(index), SIDE, colour)
        return Split(images, files.labels, self.classes, files.ids)

    def preprocessing(self) -> Preprocessing:
        return small_preprocessing(self.followed, self.mean, self.std)

    def transform(self) -> Crop:
        return training_crop(
            self.preprocessing(), self.padding, self.flip, self.crop_scale, self.augment_policy
        )

    def storage(self) -> dict[str, Any]:
        return {} if self.archive else {"colour": self.preprocessing().colour}

    def contents(self) -> Iterable[np.ndarray]:
        if not (archive := self.archive):
            return [self._files(split).contents() for split in NAMES]
        paths = sorted(archive.iterdir()) if archive.is_dir() else [archive]
        entries = file_index.index(archive, np.array([*map(os.fsencode, paths)]), workers=0)
        return [entries["id"][:, None]]

    def sample_name(self, split: str, index: int) -> str:
        if self.is_prepared or self.archive:
            return super().sample_name(split, index)
        return str(self._files(split).path(index))
