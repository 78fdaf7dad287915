"""Photos in one folder per class, such as ImageNet's or a user's own."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from lit_shift._errors import InputError
from lit_shift.data import folders, layout
from lit_shift.data.augmentation import Policy, checked_policy, checked_scale, training_crop
from lit_shift.data.flat_labels import labelled_flat_files
from lit_shift.data.held_out import held_out
from lit_shift.data.image_files import ImageFiles
from lit_shift.data.label_values import Classes
from lit_shift.data.module import LoaderName, RecipeDataModule
from lit_shift.preprocessing.deep_pixels import range_of
from lit_shift.preprocessing.record import Preprocessing
from lit_shift.preprocessing.resize import Resize
from lit_shift.preprocessing.transforms import Crop
from lit_shift.storage.provenance import HeldOut

LARGEST_SIZE, IMAGE_SIZE, CROP_SIZE = 1024, 256, 224
LEAST_SHARE = 0.7  # of a chosen `image_size`, below which a model's own crop would see too little
RULES = ("content", "name")
TRAIN_SIZE = "train_image_size"  # a key of prepared records and of checkpoints


def _sizes(image_size: int | None, crop_size: int | None, model: Preprocessing) -> tuple[int, int]:
    """One that is not given is the model's own, or else keeps the model's ratio to the other."""
    own_size, own_crop = model.image_size or IMAGE_SIZE, model.crop_size or CROP_SIZE
    if image_size is None:
        crop_size = own_crop if crop_size is None else crop_size
        fits = not model.image_size and crop_size <= IMAGE_SIZE
        return own_size if fits else min(crop_size * own_size // own_crop, LARGEST_SIZE), crop_size
    if crop_size is None:
        least = LEAST_SHARE * image_size if model.crop_size else 0
        fits = image_size == own_size or least <= own_crop <= image_size
        crop_size = own_crop if fits else max(image_size * own_crop // own_size, 1)
    return image_size, crop_size


def _setting(name: str) -> Any:
    """An attribute that reads as it is resolved, and is set as the argument would be."""

    def choose(self: "ImageFolderDataModule", value: Any) -> None:
        self.chosen = replace(self.chosen, **{name: value})

    return property(lambda self: getattr(self._settings(), name), choose)


class ImageFolderDataModule(RecipeDataModule):
    """Photos in one folder for each class.

    Each image's shorter side is scaled to `image_size`, and its centre square is kept.
    Training takes a random crop of that square, and evaluation the central one. The sizes, `mean`,
    `std` and `interpolation` that you leave out come from `Classifier`'s checkpoint or pretrained
    model. The defaults below hold where it has neither.

    - If you give one size, the other keeps the model's ratio to it; but the model's own crop stays
      while it is at least 70% of your `image_size`. Sizes are at most 1,024.
    - A folder of class folders is a split if a word in its name says which, as in `training_set`,
      `dev` or `TestSet`. Beside a validation or test folder, one without such a word trains. A test
      folder without class folders is left out, unless `val_labels` labels it.
    - Classes are numbered in sorted order. The validation split may lack some, and may not add any.
      Images may lie at any depth, links are followed, and hidden files are skipped.
    - `val_labels` is UTF-8 text. It is a table of files and classes with any usual separator, such
      as Kaggle's `LOC_val_solution.csv`; or one class a line; or the ImageNet devkit's ground
      truth, with `meta.mat` beside it. Numbers count the classes from 0 or from 1, whichever alone
      fits. If several columns could hold the classes, head the right one `label` or `class`.

    Args:
        root: A folder with `train/<class>/`, and perhaps `val/` and `test/`; or one that holds the
            class folders itself; or a prepared folder.
        batch_size: The total over all devices.
        image_size: By default 256, or that of a prepared folder.
        crop_size: The model's input; by default 224.
        flip: Whether half the training images are mirrored.
        mean: Of each channel, on a scale from 0 to 1; by default ImageNet's. One value gives grey.
        std: The standard deviations, in the same form as `mean`.
        val_labels: The label file of a validation folder that has no class folders.
        val_fraction: Without a validation folder, about this share of the photos is held out.
        skip_corrupt: Whether unreadable images are named and left out, in place of an error.
        jpeg_quality: Stores the training images of prepared files as JPEG. By default they are
            raw, as the other splits always are.
        num_workers: For each device; by default its share of the cores, up to 16. When up to
            four cores also train, the default ones are threads that read between the steps.
        loader: `ffcv`, `torch`, or `auto`, which takes FFCV where it is installed.
        splits: The training, validation and test folders in `root`, as many as there are. Empty if
            `root` holds the classes. By default the folders' contents and names decide.
        interpolation: `bilinear` (the default), `bicubic`, `lanczos`, `hamming`, `box` or
            `nearest`.
        crop_scale: The least and the greatest share of the area that a random-resized crop takes,
            such as `[0.08, 1]`. It replaces the plain random crop.
        augment_policy: torchvision's `rand_augment`, `trivial_augment`, `auto_augment_imagenet` or
            `auto_augment_cifar10`, for the training images.
        train_image_size: The side at which training photos are kept for `crop_scale`, so that
            small crops stay sharp. By default `image_size`, or that of a prepared folder.
        count_duplicates: Whether validation and test count samples that the model was trained on,
            as published benchmarks do. By default they leave them out.

    Raises:
        ValueError: An option is out of its range. When the data are first read: the folders or the
            label file have no reading or several, or an image cannot be read and `skip_corrupt` is
            off.
    """

    kind, may_reside = "images", False
    stored_options = (
        *("root", "batch_size", "flip", "val_labels", "val_fraction", "count_duplicates"),
        *("skip_corrupt", "jpeg_quality", "splits", "crop_scale", "augment_policy", TRAIN_SIZE),
    )

    def __init__(
        self,
        root: str | Path,
        batch_size: int = 256,
        image_size: int | None = None,
        crop_size: int | None = None,
        flip: bool = True,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        val_labels: str | Path | None = None,
        val_fraction: float = 0.1,
        skip_corrupt: bool = False,
        jpeg_quality: int | None = None,
        num_workers: int | None = None,
        loader: LoaderName = "auto",
        splits: Sequence[str] | None = None,
        interpolation: str | None = None,
        crop_scale: Sequence[float] | None = None,
        augment_policy: Policy | None = None,
        train_image_size: int | None = None,
        count_duplicates: bool = False,
    ) -> None:
        super().__init__(root, batch_size, num_workers, loader)
        self.crop_scale = checked_scale(crop_scale)
        self.augment_policy = checked_policy(augment_policy)
        for key, size in (("image_size", image_size), (TRAIN_SIZE, train_image_size)):
            if size is not None and not 1 <= size <= LARGEST_SIZE:
                raise InputError(f"{key} must be from 1 to {LARGEST_SIZE}, got {size}")
        self.train_image_size = train_image_size
        if jpeg_quality is not None and not 1 <= jpeg_quality <= 100:
            raise InputError(f"jpeg_quality must be from 1 to 100, got {jpeg_quality}")
        for name, values in (("mean", mean), ("std", std)):
            if values is not None and (len(values) not in (1, 3) or not np.isfinite(values).all()):
                raise InputError(f"{name} needs three numbers, or one for grey; got {values}")
        if std is not None and not min(std) > 0:
            raise InputError(f"std must be above 0, got {std}")
        mean, std = (None if values is None else list(map(float, values)) for values in (mean, std))
        self.chosen = Preprocessing(None, mean, std, image_size, crop_size, interpolation)
        self.flip, self.jpeg_quality = flip, jpeg_quality
        self.val_labels = None if val_labels is None else Path(val_labels).expanduser()
        self.val_fraction, self.skip_corrupt = val_fraction, skip_corrupt
        self.splits, self.count_duplicates = splits, count_duplicates
        self._listings: dict[tuple[str, ...], ImageFiles] = {}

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
        val = self.split_folders.get("val") if self.splits is None else None
        return {
            "classes": folders.class_names(*by_class),
            "splits": list(dict.fromkeys(["train", "val", *self.split_folders])),
            "validates_on_test": val is not None and layout.role_of(val) == "test",
        }

    def held_out(self) -> HeldOut | None:
        """A model whose training photos are not all known keeps its rule, and at most its share."""
        if self.is_prepared:
            rules = (HeldOut(by, self.facts.get(f"held_out_by_{by}", 0)) for by in RULES)
            return next((rule for rule in rules if rule.fraction), None)
        if "val" in self.split_folders:
            return None
        then = self.provenance.held_out if self.provenance else None
        if then and then.by != "content":
            return HeldOut(then.by, min(float(self.val_fraction), then.fraction))
        return HeldOut("content", float(self.val_fraction))

    def _files(self, split: str) -> ImageFiles:
        """All those in one of `split_folders`."""
        folder, key = self.split_folders[split], (split, *self.classes)
        if key in self._listings:
            return self._listings[key]
        if split == "val" and self.val_labels:
            classes = Classes(self.classes, folders.folder_names(self.class_folder()))
            files = labelled_flat_files(folder, self.val_labels, classes)
        elif split == "val" and not folders.image_folders(folder):
            raise InputError(f"{folder} has no class folders; give its label file as val_labels")
        else:
            files = folders.labelled_files(folder, self.classes, [*self.split_folders.values()])
        return self._listings.setdefault(key, ImageFiles(folder, files, self._workers(1)))

    def listing(self, split: str) -> ImageFiles:
        if rule := self.held_out():
            mask = held_out(self._files("train"), self.class_folder(), rule)
            images = self._files("train").keep(mask if split == "val" else ~mask)
        else:
            images = copy.copy(self._files(split))
        images.resize, images.exact = self.preprocessing().resize(), split != "train"
        if split == "train" and self.train_image_size:
            images.resize = images.resize._replace(image_size=self.train_image_size)
        return images

    def load(self, split: str) -> ImageFiles:
        images = self.listing(split)
        return images.without_corrupt(self._workers(1)) if self.skip_corrupt else images

    def _resize_of_prepared(self) -> Resize:
        record = Preprocessing.from_dict(self.facts, self.facts["format"])
        for key in ("image_size", "interpolation"):
            if (chosen := getattr(self.chosen, key)) not in (None, stored := getattr(record, key)):
                raise InputError(f"{self.root} was prepared at {key} {stored}, not {chosen}")
        return record.resize()

    def _settings(self) -> Preprocessing:
        """All of the record that is known before the photos are read."""
        chosen, model = self.chosen, self.followed
        if self.is_prepared:
            chosen = replace(chosen, **self._resize_of_prepared()._asdict())
        image_size, crop_size = _sizes(chosen.image_size, chosen.crop_size, model)
        if not 1 <= crop_size <= image_size:
            raise InputError(
                f"crop_size must be from 1 to image_size ({image_size}), got {crop_size}"
            )
        mean = chosen.mean or model.mean or list(IMAGENET_DEFAULT_MEAN)
        std = chosen.std or model.std or list(IMAGENET_DEFAULT_STD)
        if len(mean) != len(std) or len(mean) not in (1, 3):
            raise InputError(
                f"mean and std need three values each, or one each for grey; got {mean}, {std}"
            )
        interpolation = chosen.interpolation or model.interpolation or "bilinear"
        crop_mode = chosen.crop_mode or model.crop_mode or "center"
        reading = chosen if chosen.colour else model
        record = Preprocessing(None, mean, std, image_size, crop_size, interpolation, crop_mode)
        return replace(record, colour=reading.colour, grey_range=reading.grey_range)

    image_size, crop_size, mean, std = map(_setting, ("image_size", "crop_size", "mean", "std"))

    def preprocessing(self) -> Preprocessing:
        """Unless a record says how photos are read, white is chosen to hold all the deep ones."""
        record = self._settings()
        if record.colour:
            return record
        entries = [self._files(split).entries for split in self.split_folders]
        ends = [own[end] for own in entries for end in ("low", "high")]
        values = np.concatenate([*ends, record.grey_range or []])
        values = values[~np.isnan(values)]
        grey_range = range_of(values.min().item(), values.max().item()) if len(values) else None
        return replace(record, colour="srgb", grey_range=grey_range)

    def storage(self) -> dict[str, Any]:
        larger = {TRAIN_SIZE: self.train_image_size} if self.train_image_size else {}
        share = {f"held_out_by_{rule.by}": rule.fraction} if (rule := self.held_out()) else {}
        return self.preprocessing().resize()._asdict() | larger | share

    def train_dataloader(self) -> Any:
        size = self.train_image_size or self.image_size
        if self.is_prepared:
            chosen, size = self.train_image_size, self.facts.get(TRAIN_SIZE, self.image_size)
            if chosen not in (None, size):
                raise InputError(f"{self.root} was prepared at {TRAIN_SIZE} {size}, not {chosen}")
        if size != self.image_size and not self.crop_scale:
            raise InputError(
                f"training photos of {TRAIN_SIZE} {size} need crop_scale, since a plain crop "
                "would show them at another scale than validation does"
            )
        return super().train_dataloader()

    def transform(self) -> Crop:
        return training_crop(
            self.preprocessing(), 0, self.flip, self.crop_scale, self.augment_policy
        )

    def contents(self) -> Iterable[np.ndarray]:
        return [self._files(split).contents() for split in self.split_folders]

    def settings(self) -> object:
        return self.storage(), self.skip_corrupt

    def sample_name(self, split: str, index: int) -> str:
        if self.is_prepared:
            return super().sample_name(split, index)
        images, ids = self.listing(split), self.ids(split)  # which lack the corrupt ones
        assert ids is not None
        return str(images.path(int((images.ids == ids[index]).argmax())))

    def follow(self, record: Preprocessing, is_trained: bool) -> None:
        """A prepared folder's split is fixed, and in formats 1 and 2 no ids tell photos apart."""
        super().follow(record, is_trained)
        model = self.provenance
        if not (self.is_prepared and model and (then := model.held_out)):
            return
        if not (now := self.held_out()) or now.by == then.by == "content":
            return
        if now.by != then.by or now.fraction > then.fraction:
            raise InputError(
                f"{self.root} holds out {now.fraction:.0%} of the photos by their {now.by}, and "
                f"the model's run held out others, by their {then.by}; give the photos' own folder"
            )
