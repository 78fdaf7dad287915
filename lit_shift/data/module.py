"""What the data modules share: the choice of loader, sharding, and preparing files for FFCV."""

import hashlib
import os
import warnings
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lit_shift._errors import InputError
from lit_shift.data import ffcv_import, folders, prepared
from lit_shift.data.reading import MOST_THREADS, share_of_cores
from lit_shift.data.samples import Samples
from lit_shift.data.sampling import EpochSampler
from lit_shift.data.torch_loader import torch_loader
from lit_shift.preprocessing.record import Preprocessing
from lit_shift.preprocessing.transforms import Transform
from lit_shift.storage import overlap
from lit_shift.storage.provenance import HeldOut, Provenance

LoaderName = Literal["auto", "ffcv", "torch"]


def _digest(*values: object) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode())
    return digest.hexdigest()[:20]


class RecipeDataModule(LightningDataModule):
    """`root` is the user's files, or a folder that `lit-shift prepare` has made of them.

    A subclass gives `kind`, `inspect`, `load`, `preprocessing`, `transform` and `contents`. The
    splits are `train`, `val` and perhaps `test`; without that, testing uses `val`.
    """

    kind: ClassVar[str]
    stored_options: ClassVar[tuple[str, ...]]  # which a checkpoint keeps for the command line
    jpeg_quality: int | None = None
    count_duplicates = False
    may_reside = True  # on a device. Photos do not: reading them all would take too long

    def __init__(
        self, root: str | Path | None, batch_size: int, num_workers: int | None, loader: LoaderName
    ) -> None:
        super().__init__()
        if batch_size < 1:
            raise InputError(f"batch_size must be at least 1, got {batch_size}")
        if num_workers is not None and num_workers < 0:
            raise InputError(f"num_workers cannot be negative, got {num_workers}")
        if loader not in ("auto", "ffcv", "torch"):
            raise InputError(f"loader must be 'auto', 'ffcv' or 'torch', got {loader!r}")
        self.root = Path(root or "").expanduser()
        self.is_prepared = root is not None and (self.root / prepared.RECORD).exists()
        self.batch_size, self.num_workers, self.loader = batch_size, num_workers, loader
        self._splits: dict[str, Samples] = {}
        self._ids: dict[str, np.ndarray | None] = {}
        self._lease: object = None
        self.followed = Preprocessing()
        self.provenance: Provenance | None = None  # of the model, if `Classifier` has told it
        self._loaded_as: object = None  # the `settings` of the samples in `_splits`

    def inspect(self) -> dict[str, Any]:
        """From the user's files: `classes`, `splits`, and what else `transform` needs."""
        raise NotImplementedError

    def load(self, split: str) -> Samples:
        raise NotImplementedError

    def preprocessing(self) -> Preprocessing:
        """From the user's options, else from `followed`, else from the defaults."""
        raise NotImplementedError

    def transform(self) -> Transform:
        raise NotImplementedError

    def contents(self) -> Iterable[np.ndarray]:
        """Of each of the user's splits, a row for each sample or file: its id, and any label."""
        raise NotImplementedError

    def settings(self) -> object:
        """All else on which the stored samples depend."""
        return self.storage()

    def held_out(self) -> HeldOut | None:
        """How the validation photos were taken from the training photos, if they were."""
        return None

    def sample_name(self, split: str, index: int) -> str:
        return f"sample {index} of {split}"

    def class_folder(self) -> Path | None:
        """The folder whose subfolders name the classes, if there is one."""
        return None

    @cached_property
    def facts(self) -> dict[str, Any]:
        if not self.root.exists():
            raise InputError(f"the data root {self.root} does not exist")
        if not self.is_prepared:
            return self.inspect()
        record = prepared.read_record(self.root / prepared.RECORD)
        if record.get("kind") != self.kind:
            raise InputError(
                f"{self.root} holds {record.get('kind')}, and this recipe needs {self.kind}"
            )
        return record

    @property
    def classes(self) -> list[str]:
        return self.facts["classes"]

    @property
    def multilabel(self) -> bool:
        """Whether each sample has a list of tags, and not one class."""
        return bool(self.facts.get("multilabel"))

    @cached_property
    def validates_on_test(self) -> bool:
        """Whether the validation split is the data's test split, by which nothing is chosen."""
        return self.facts.get("validates_on_test", False)

    def follow(self, record: Preprocessing, is_trained: bool) -> None:
        """Takes a model's preprocessing wherever the user has chosen none.

        If the model `is_trained` with that record, each departure from it is warned of.
        """
        if is_trained and (shape := record.shape()):
            trained = "features" if len(shape) == 1 else "images"
            given = "features" if self.kind == "features" else "images"
            if trained != given:
                raise InputError(f"the model was trained on {trained}, and the data are {given}")
        self.followed = record
        own = self.preprocessing()
        if record.classes:
            self._keep_numbering(record.classes)
        if not self.is_prepared and (settings := self.settings()) != self._loaded_as:
            self._loaded_as = settings
            self._forget_samples()
        if is_trained and (changes := own.departures_from(record)):
            warnings.warn(
                f"the data's options replace what the model was trained with: {changes}",
                stacklevel=1,
            )

    def _keep_numbering(self, stored: list[str]) -> None:
        """Takes a checkpoint's classes if they add only folders that were left out."""
        if self.is_prepared or stored == self.classes or not (folder := self.class_folder()):
            return
        present = {*folders.folder_names(folder), *folders.SYSTEM_FOLDERS}
        if {*self.classes} < {*stored} <= present:
            self.facts["classes"] = list(stored)
            self._forget_samples()

    def _forget_samples(self) -> None:
        self._splits.clear()
        self._ids.clear()
        vars(self).pop("ffcv_folder", None)

    def description(self) -> dict[str, Any]:
        """What a checkpoint keeps, to make the same input from a file."""
        return replace(self.preprocessing(), classes=self.classes).to_dict()

    def origin(self) -> dict[str, Any]:
        """What `validate` needs to make this module again."""
        options = {name: getattr(self, name) for name in self.stored_options}
        absolute = {k: os.path.abspath(v) for k, v in options.items() if isinstance(v, Path)}
        return {"kind": self.kind, "options": options | absolute}

    def storage(self) -> dict[str, Any]:
        """The preprocessing that prepared files have been through."""
        return {}

    def split(self, name: str) -> Samples:
        if name not in self._splits:
            self._splits[name] = self.load(name)
        return self._splits[name]

    def ids(self, split: str) -> np.ndarray | None:
        """Of the samples that the loader reads."""
        if split not in self._ids and (folder := self.ffcv_folder):
            count = prepared.read_record(folder / prepared.RECORD)["splits"][split]["samples"]
            self._ids[split] = prepared.read_ids(folder, split, count)
        elif split not in self._ids:
            self._ids[split] = self.split(split).ids
        return self._ids[split]

    def tags(self, split: str) -> torch.Tensor:
        """[samples, n], of data that are `multilabel`."""
        if self.is_prepared:
            return torch.from_numpy(prepared.read_tags(self.root, split))
        return self.split(split).labels

    def fingerprint(self) -> str:
        """Of the classes and the labelled samples, wherever they lie and however they are read."""
        if self.is_prepared:
            return self.facts.get("fingerprint") or _digest(self.facts)
        return _digest(self.classes, *(rows[np.lexsort(rows.T)] for rows in self.contents()))

    def digest(self) -> str:
        """Of all that decides what `prepare` writes."""
        settings = prepared.FORMAT, self.jpeg_quality, self.classes, self.settings()
        return _digest(settings, *self.contents())

    def prepare(self, folder: Path) -> None:
        """Writes the .beton files and their record, unless they are there."""
        ffcv_import.require("preparing data")
        from lit_shift.data.beton import write_beton

        with prepared.writing(folder) as draft:
            if draft is None:
                return
            rank_zero_info(f"lit_shift: preparing {self.root} for FFCV in {folder}")
            splits = {}
            for name in self.facts["splits"]:
                path, samples = draft / f"{name}.beton", self.load(name)
                quality = self.jpeg_quality if name == "train" else None
                write_beton(path, samples, quality, self._workers(1))
                np.save(draft / f"{name}_ids.npy", samples.ids)
                if self.multilabel:
                    np.save(draft / f"{name}_tags.npy", samples.labels.numpy())
                splits[name] = {"samples": len(samples.labels), "bytes": path.stat().st_size}
            record = {"kind": self.kind, **self.facts, **self.storage(), "splits": splits}
            record["fingerprint"] = self.fingerprint()
            prepared.write_record(draft / prepared.RECORD, record)

    @cached_property
    def ffcv_folder(self) -> Path | None:
        """Decides on the loader, and says which it is. The user's own files are prepared once."""
        self.description()  # refuses wrong data and settings before anything is written
        if self.is_prepared and self.loader == "torch":
            raise InputError(
                f"{self.root} is prepared for FFCV; the torch loader takes the original files"
            )
        if self.is_prepared or self.loader == "ffcv":
            ffcv_import.require("reading prepared data" if self.is_prepared else "loader=ffcv")
        if self.loader == "torch" or ffcv_import.obstacle():
            why = (
                ""
                if self.loader == "torch"
                else f", since FFCV is unavailable ({ffcv_import.obstacle()})"
            )
            rank_zero_info(f"lit_shift: loading with the torch loader{why}")
            return None
        folder = self.root if self.is_prepared else self._cached_copy()
        rank_zero_info(f"lit_shift: loading with FFCV from {folder}")
        return folder

    def _cached_copy(self) -> Path:
        from lit_shift.data import cache  # needs POSIX locks, which the torch loader does not

        folder = cache.copy_path(self.kind, self.root, _digest(*self.contents()), self.digest())
        self._lease = cache.Lease(folder)
        cache.remove_outdated(folder)
        self.prepare(folder)
        return folder

    def _workers(self, processes: int) -> int:
        most = share_of_cores(processes)
        return min(most, 16) if self.num_workers is None else min(self.num_workers, most)

    def train_dataloader(self) -> Any:
        loader = self._loader("train")
        self._report_duplicates()
        return loader

    def _report_duplicates(self) -> None:
        if (trained := self.ids("train")) is None:
            return
        for split in list(self.facts["splits"])[1:]:
            if (ids := self.ids(split)) is None or not (are_copies := np.isin(ids, trained)).any():
                continue
            copy = int(are_copies.argmax())
            original = int((trained == ids[copy]).argmax())
            rank_zero_warn(
                f"{are_copies.sum():,} of the {len(ids):,} samples of the {split} split are "
                f"training samples too: {self.sample_name(split, copy)} is the same as "
                f"{self.sample_name('train', original)}"
            )

    def val_dataloader(self) -> Any:
        return self._loader("val")

    def test_dataloader(self) -> Any:
        if "test" in self.facts["splits"]:
            return self._loader("test")
        if not self.validates_on_test:
            rank_zero_info("lit_shift: there is no test split, so the validation split is scored")
        return self._loader("val")

    def _reads_between_steps(self, samples: int, workers: int) -> bool:
        """Forked workers would have one batch to read, or take a few cores from the training."""
        is_on_host = self.trainer is not None and self.trainer.strategy.root_device.type == "cpu"
        return samples <= self.batch_size or (is_on_host and workers <= MOST_THREADS)

    def _loader(self, split: str) -> Any:
        trainer = self.trainer
        world_size, rank = (trainer.world_size, trainer.global_rank) if trainer else (1, 0)
        if self.batch_size % world_size:
            raise InputError(
                f"batch_size is the total over all devices, so it ({self.batch_size}) must be "
                f"divisible by their number ({world_size})"
            )
        source: Any
        if folder := self.ffcv_folder:
            from lit_shift.data.ffcv_loader import FfcvLoader

            record = prepared.read_record(folder / prepared.RECORD)
            tags = self.tags(split) if self.multilabel else None
            make: Any = partial(FfcvLoader, lease=self._lease, tags=tags)
            source, size = (
                prepared.checked_file(folder, record, split),
                record["splits"][split]["samples"],
            )
        else:
            make, source = torch_loader, self.split(split)
            size = len(source.labels)
        indices, stated = np.arange(size), None
        ids = self.ids(split)
        if split != "train" and self.provenance:
            indices, stated = overlap.scored(size, ids, self.provenance, self.count_duplicates)
        if (size := len(indices)) < world_size:
            raise InputError(f"the {split} split has {size} samples for {world_size} devices")
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0))  # set by seed_everything
        sampler = EpochSampler(size, split == "train", seed, world_size, rank)
        sampler.indices = indices
        # A resumed trainer starts its first iterator before it tells the sampler the epoch.
        sampler.set_epoch(trainer.current_epoch if trainer else 0)
        sampler.repeats = bool(getattr(trainer, "overfit_batches", 0))
        workers = self._workers(trainer.num_devices if trainer else 1)
        if not folder and self.num_workers is None and self._reads_between_steps(size, workers):
            make, workers = partial(make, threads=workers), 0
        loader = make(source, self.transform(), sampler, self.batch_size // world_size, workers)
        loader.ids, loader.overlap = ids, stated  # for `HeldOutCheck`
        loader.may_reside = self.may_reside
        if split != "train" and getattr(loader, "is_lossy", False):
            warnings.warn(
                f"the {split} split of {self.root} is stored as JPEG, so its accuracy may differ "
                "from what `predict` gives for the photos; prepare them again",
                stacklevel=1,
            )
        return loader
