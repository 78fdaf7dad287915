"""Photos in one folder per class, such as ImageNet's or a user's own."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from lit_shift._errors import InputError
from lit_shift.data import folders
from lit_shift.data.flat_labels import labelled_flat_files
from lit_shift.data.images import ImageFiles
from lit_shift.data.module import LoaderName, RecipeDataModule
from lit_shift.data.samples import split_mask
from lit_shift.data.transforms import Crop

VAL_NAMES = ("val", "valid", "validation", "test")
LARGEST_SIZE = 1024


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
        val_fraction: Without a validation folder, this share of each class is held out.
        skip_corrupt: Whether unreadable images are named and left out, in place of an error.
        jpeg_quality: Of the images in prepared files. None stores them raw.
        num_workers: For each device; by default its share of the cores, up to 16.
        loader: `auto` takes FFCV where it is installed.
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

    @cached_property
    def split_folders(self) -> dict[str, Path]:
        if not self.root.is_dir():
            raise InputError(f"the data root {self.root} is not a folder")
        found = {path.name.lower(): path for path in folders.subfolders(self.root)}
        if "train" not in found:
            return {"train": self.root}
        held_out = [found[name] for name in VAL_NAMES if name in found]
        # A test folder without class folders has no labels, unless they are given.
        if held_out[-1:] == [found.get("test")] and not folders.subfolders(held_out[-1]):
            held_out = held_out[:-1] or held_out * bool(self.val_labels)
        splits = {"train": found["train"], **({"val": held_out[0]} if held_out else {})}
        return splits | ({"test": found["test"]} if found.get("test") in held_out[1:] else {})

    def inspect(self) -> dict[str, Any]:
        if self.val_labels and "val" not in self.split_folders:
            raise InputError(f"val_labels is given, but {self.root} has no train/ and val/ folders")
        return {
            "classes": folders.class_names(self.split_folders["train"]),
            "splits": list(dict.fromkeys(["train", "val", *self.split_folders])),
            "image_size": self.image_size or 256,
        }

    def listing(self, split: str) -> ImageFiles:
        folder = self.split_folders.get(split, self.split_folders["train"])
        if split == "val" and self.val_labels:
            files = labelled_flat_files(folder, self.val_labels, self.classes)
        elif split == "val" and not folders.subfolders(folder):
            raise InputError(f"{folder} has no class folders; give its label file as val_labels")
        else:
            files = folders.labelled_files(folder, self.classes)
        images = ImageFiles(files, self.facts["image_size"])
        if "val" in self.split_folders:
            return images
        return images.keep(split_mask(images.labels, self.val_fraction, split))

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
