"""Photos in one folder per class, such as ImageNet's or a user's own."""

import warnings
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from lit_shift._errors import InputError
from lit_shift.data import folders, layout
from lit_shift.data.flat_labels import labelled_flat_files
from lit_shift.data.held_out import held_out
from lit_shift.data.images import ImageFiles
from lit_shift.data.label_values import Classes
from lit_shift.data.module import LoaderName, RecipeDataModule
from lit_shift.data.transforms import Crop

LARGEST_SIZE = 1024
HELD_OUT = "held_out_by_name"  # a key of prepared records and of checkpoints


class ImageFolderDataModule(RecipeDataModule):
    """Each image's shorter side is scaled to `image_size`, and its centre square is kept.

    Training takes a random crop of that square, and evaluation the central one.

    Args:
        root: A folder with `train/<class>/`, and perhaps `val/` and `test/`; or one that holds the
            class folders itself; or a prepared folder.
        batch_size: The total over all devices.
        image_size: By default 256, or that of a prepared folder.
        crop_size: The model's input.
        flip: Whether half the training images are mirrored.
        mean: Of each channel, on a scale from 0 to 1.
        std: Likewise.
        val_labels: The label file of a validation folder that has no class folders.
        val_fraction: Without a validation folder, about this share of the photos is held out.
        skip_corrupt: Whether unreadable images are named and left out, in place of an error.
        jpeg_quality: Of the images in prepared files. None stores them raw.
        num_workers: For each device; by default its share of the cores, up to 16.
        loader: `auto` takes FFCV where it is installed.
        splits: The training, validation and test folders in `root`, as many as there are. Empty if
            `root` holds the classes. By default the folders' contents and names decide.
    """

    kind = "images"

    def __init__(
        self,
        root: str | Path,
        batch_size: int = 256,
        image_size: int | None = None,
        crop_size: int = 224,
        flip: bool = True,
        mean: Sequence[float] = IMAGENET_DEFAULT_MEAN,
        std: Sequence[float] = IMAGENET_DEFAULT_STD,
        val_labels: str | Path | None = None,
        val_fraction: float = 0.1,
        skip_corrupt: bool = False,
        jpeg_quality: int | None = 90,
        num_workers: int | None = None,
        loader: LoaderName = "auto",
        splits: Sequence[str] | None = None,
    ) -> None:
        super().__init__(root, batch_size, num_workers, loader)
        if image_size is not None and not 1 <= image_size <= LARGEST_SIZE:
            raise InputError(f"image_size must be from 1 to {LARGEST_SIZE}, got {image_size}")
        if jpeg_quality is not None and not 1 <= jpeg_quality <= 100:
            raise InputError(f"jpeg_quality must be from 1 to 100, got {jpeg_quality}")
        if len(mean) != 3 or len(std) != 3 or not min(std) > 0:
            raise InputError(f"mean and std need three values each, std above 0; got {mean}, {std}")
        self.image_size, self.crop_size, self.flip = image_size, crop_size, flip
        self.mean, self.std, self.jpeg_quality = mean, std, jpeg_quality
        self.val_labels = None if val_labels is None else Path(val_labels).expanduser()
        self.val_fraction, self.skip_corrupt = val_fraction, skip_corrupt
        self.splits = splits
        self._restored: dict[str, Any] = {}

    @cached_property
    def split_folders(self) -> dict[str, Path]:
        if not self.root.is_dir():
            raise InputError(f"the data root {self.root} is not a folder")
        if self.splits is not None:
            return layout.named_splits(self.root, self.splits)
        return layout.find_splits(self.root, has_labels=self.val_labels is not None)

    def class_folder(self) -> Path:
        return self.split_folders["train"]

    def inspect(self) -> dict[str, Any]:
        if self.val_labels and "val" not in self.split_folders:
            raise InputError(f"val_labels is given, but {self.root} has no train/ and val/ folders")
        by_class = [f for s, f in self.split_folders.items() if s != "val" or not self.val_labels]
        facts: dict[str, Any] = {
            "classes": folders.class_names(*by_class),
            "splits": list(dict.fromkeys(["train", "val", *self.split_folders])),
            "image_size": self.image_size or 256,
        }
        if "val" not in self.split_folders:
            facts[HELD_OUT] = float(self.val_fraction)
        return facts

    def listing(self, split: str) -> ImageFiles:
        folder = self.split_folders.get(split, self.split_folders["train"])
        if split == "val" and self.val_labels:
            classes = Classes(self.classes, folders.folder_names(self.class_folder()))
            files = labelled_flat_files(folder, self.val_labels, classes)
        elif split == "val" and not folders.image_folders(folder):
            raise InputError(f"{folder} has no class folders; give its label file as val_labels")
        else:
            files = folders.labelled_files(folder, self.classes, [*self.split_folders.values()])
        images = ImageFiles(files, self.facts["image_size"])
        if "val" in self.split_folders:
            return images
        mask = torch.from_numpy(held_out(files, folder, self.val_fraction))
        return images.keep(mask if split == "val" else ~mask)

    def load(self, split: str) -> ImageFiles:
        images = self.listing(split)
        return images.without_corrupt(self._workers(1)) if self.skip_corrupt else images

    def transform(self) -> Crop:
        stored = self.facts["image_size"]
        if self.image_size not in (None, stored):
            raise InputError(
                f"{self.root} was prepared at image_size {stored}, not {self.image_size}"
            )
        if not 1 <= self.crop_size <= stored:
            raise InputError(
                f"crop_size must be from 1 to image_size ({stored}), got {self.crop_size}"
            )
        return Crop(self.crop_size, 0, self.flip, self.mean, self.std)

    def sources(self) -> Iterable[Any]:
        yield self.facts, self.skip_corrupt
        for split in self.facts["splits"]:
            images = self.listing(split)
            yield images.labels.numpy().tobytes()
            yield from map(images.path, range(len(images.labels)))

    def label_files(self) -> list[Path]:
        return [self.val_labels] if self.val_labels else []

    def state_dict(self) -> dict[str, Any]:
        """The share that is held out by name, or None where the data has another split."""
        return {HELD_OUT: self.facts.get(HELD_OUT)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict

    def _loader(self, split: str) -> Any:
        if split == "val" and self.trainer and self.trainer.ckpt_path:
            self._warn_of_another_split()
        return super()._loader(split)

    def _warn_of_another_split(self) -> None:
        """Checkpoints without our state held photos out by their place in the listing."""
        now, then = self.facts.get(HELD_OUT), self._restored.get(HELD_OUT)
        if now and now != then:
            before = f"val_fraction {then}" if then else "another rule"
            warnings.warn(
                f"the held-out split has changed: the checkpoint's was made by {before}, so "
                "validation may include photos that it was trained on",
                stacklevel=1,
            )
