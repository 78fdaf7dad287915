"""Fixed features in NumPy files, for training a classifier alone."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_shift._errors import InputError
from lit_shift.data import file_index, prepared
from lit_shift.data.module import LoaderName, RecipeDataModule
from lit_shift.data.samples import split_mask
from lit_shift.preprocessing.record import Preprocessing
from lit_shift.preprocessing.transforms import Standardise
from lit_shift.wta.losses.labels import PADDING

RECORD = "features.json"
MEAN_NORM, MEASURED_ROWS, MOST_CLASSES = 8, 8192, 1 << 24


def _array(path: Path, of_labels: bool = False) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the array {path}: {error}") from error
    ranks, kinds = ((1, 2), "iu") if of_labels else ((2,), "fiub")
    if array.ndim not in ranks or array.dtype.kind not in kinds or not array.size:
        wanted = "integers, [rows] or [rows, n]" if of_labels else "[rows, width] numbers"
        raise InputError(
            f"{path} holds {array.dtype} of shape {list(array.shape)}; expected {wanted}"
        )
    return array


def _labels(path: Path, trains: bool) -> Tensor:
    """A class for each row, or a padded list of tags."""
    stored = _array(path, of_labels=True)
    given = stored[stored != PADDING] if stored.ndim == 2 else stored
    if not (given.size and 0 <= given.min() <= given.max() < MOST_CLASSES):
        padded = f", and padded with {PADDING}" * (stored.ndim == 2)
        raise InputError(f"the labels in {path} must be from 0 to {MOST_CLASSES - 1}{padded}")
    if stored.ndim == 2 and given.size == stored.size:
        as_tags = f"or lists of tags, which a further column of {PADDING} would settle"
        if trains and stored.shape[1] == 1:
            raise InputError(f"{path} may hold classes, whose shape should be [rows], {as_tags}")
        if stored.shape[1] > 1 and given.max() <= 1:
            raise InputError(
                f"{path} may hold a 0 or 1 for each class, in place of which a row should list "
                f"its classes' numbers, padded with {PADDING}; {as_tags}"
            )
    return torch.from_numpy(np.array(stored, np.int64, order="C"))


class FeatureRows:
    """Mapped from the file. float16 stays as it is, and all other types become float32."""

    def __init__(self, folder: Path, name: str) -> None:
        self.path, label_path = (folder / f"{name}_{part}.npy" for part in ("features", "labels"))
        self.labels = _labels(label_path, name == "train")
        count = len(_array(self.path))
        if count != len(self.labels):
            raise InputError(
                f"{self.path} has {count} rows, and there are {len(self.labels)} labels"
            )
        self.name, self.rows = name, torch.arange(count)
        self.mapped: np.ndarray | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "mapped": None}  # a worker maps the file itself

    @cached_property
    def row_ids(self) -> np.ndarray:
        """Of all the rows in the file."""
        return file_index.index_rows(self.path, _array(self.path))

    @property
    def ids(self) -> np.ndarray:
        """Those of the photos, if the rows were extracted from photos."""
        folder, count = self.path.parent, len(_array(self.path))
        ids = prepared.read_ids(folder, self.name, count) if (folder / RECORD).exists() else None
        return (self.row_ids if ids is None else ids)[self.rows.numpy()]

    def keep(self, mask: Tensor) -> "FeatureRows":
        self.rows, self.labels = self.rows[mask], self.labels[mask]
        return self

    def read(self, indices: Tensor) -> Tensor:
        if self.mapped is None:
            self.mapped = _array(self.path)
        rows, half = self.rows[indices], self.mapped.dtype.newbyteorder("=") == np.float16
        values = torch.from_numpy(
            np.asarray(self.mapped[rows.numpy()], "f2" if half else "f4", "C")
        )
        if not torch.stack(values.aminmax()).isfinite().all():
            row = rows[~values.isfinite().all(1)][0]
            raise InputError(f"row {row} of {self.path} has a value that is not a finite float32")
        return values


class FeatureDataModule(RecipeDataModule):
    """Fixed features and their labels, from `.npy` files.

    They are centred, and scaled to a mean norm of 8, so that one learning rate suits any.
    `Classifier` moves that scaling into a `softmax_layer`, and the batches are then raw.
    Labels are a class for each row, or several tags as [rows, n], padded with -100.

    With tags, `Classifier` starts each untrained bias at its tag's log-odds, rehashes a head at
    every step unless `rehash_every` is set, and refuses mixing, smoothing and cosine heads.

    Args:
        root: A folder with `train_features.npy` and `train_labels.npy`, and perhaps the same for
            `val` and `test`, as `lit-shift extract` writes; or a prepared folder.
        batch_size: The total over all devices.
        val_fraction: Without `val` and `test`, this share of each class is held out; with tags,
            of all rows.
        num_workers: For each device.
        loader: `ffcv`, `torch`, or `auto`, which takes FFCV where it is installed.
        count_duplicates: Whether validation and test count samples that the model was trained on,
            as published benchmarks do. By default they leave them out.

    Raises:
        ValueError: An option is out of its range. When the data are first read: a file is missing
            or damaged, the arrays do not fit each other, or their extraction is unfinished.
    """

    kind, stored_options = "features", ("root", "batch_size", "val_fraction", "count_duplicates")

    def __init__(
        self,
        root: str | Path,
        batch_size: int = 256,
        val_fraction: float = 0.5,
        num_workers: int = 0,
        loader: LoaderName = "auto",
        count_duplicates: bool = False,
    ) -> None:
        super().__init__(root, batch_size, num_workers, loader)
        self.val_fraction, self.count_duplicates = val_fraction, count_duplicates

    def _names(self) -> dict[str, str]:
        """Each split's name in the files."""
        held_out = [n for n in ("val", "test") if (self.root / f"{n}_features.npy").exists()]
        return dict(
            zip(("train", "val", "test"), ["train", *(held_out or ["train"])], strict=False)
        )

    def inspect(self) -> dict[str, Any]:
        record = prepared.read_record(self.root / RECORD) if (self.root / RECORD).exists() else {}
        if not record.get("complete", True):
            raise InputError(
                f"the extraction into {self.root} is unfinished; run it again to go on"
            )
        splits = {name: self.load(name) for name in self._names()}
        train, most = splits["train"], max(int(s.labels.max()) for s in splits.values())
        classes = record.get("classes") or [str(label) for label in range(most + 1)]
        if most >= len(classes):
            raise InputError(f"{self.root} has the label {most}, and {len(classes)} classes")
        count = len(train.labels)
        rows = train.read(
            torch.linspace(0, count - 1, min(count, MEASURED_ROWS), dtype=torch.float64).long()
        ).double()
        for own in splits.values():
            if (width := own.read(torch.tensor([0])).size(1)) != rows.size(1):
                raise InputError(f"{own.path} has {width} columns, and training has {rows.size(1)}")
            if own.labels.dim() != train.labels.dim():
                raise InputError(
                    f"the labels of {own.path} have shape {list(own.labels.shape)}, and those of "
                    f"training {list(train.labels.shape)}; make all [rows], or all [rows, n]"
                )
        mean = rows.mean(0)
        std = (rows - mean).norm(dim=1).mean().item() / MEAN_NORM or 1.0
        statistics = {"mean": mean.float().tolist(), "std": [std]}
        return {
            "classes": classes,
            "splits": list(splits),
            "extractor": record.get("extractor"),
            "validates_on_test": record.get("validates_on_test") or self._names()["val"] == "test",
            "multilabel": train.labels.dim() == 2 or None,
            **statistics,
        }

    def load(self, split: str) -> FeatureRows:
        names = self._names()
        rows = FeatureRows(self.root, names[split])
        if names["val"] != "train":
            return rows
        groups = rows.labels if rows.labels.dim() == 1 else torch.zeros_like(rows.rows)
        return rows.keep(split_mask(groups, self.val_fraction, split))

    def preprocessing(self) -> Preprocessing:
        """A trained model's scaling replaces that which is measured on these features."""
        own, trained = Preprocessing.from_dict(self.facts), self.followed
        if not (trained.takes_features and trained.mean):
            return own
        if len(trained.mean) != (width := len(self.facts["mean"])):
            raise InputError(
                f"{self.root} has {width} features, and the model takes {len(trained.mean)}"
            )
        return replace(own, mean=trained.mean, std=trained.std)

    def transform(self) -> Standardise:
        return self.preprocessing().standardise()

    def contents(self) -> Iterable[np.ndarray]:
        for name in dict.fromkeys(self._names().values()):
            rows = FeatureRows(self.root, name)
            yield np.column_stack([rows.row_ids, rows.labels.numpy()])

    def settings(self) -> object:
        return self.val_fraction

    def sample_name(self, split: str, index: int) -> str:
        if self.is_prepared:
            return super().sample_name(split, index)
        rows = self.load(split)
        return f"row {rows.rows[index]} of {rows.path}"
