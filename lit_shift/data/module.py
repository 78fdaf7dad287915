"""What the data modules share: the choice of loader, sharding, and preparing files for FFCV."""

import hashlib
import os
import warnings
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Literal

from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_info

from lit_shift._errors import InputError
from lit_shift.data import ffcv_import, folders, prepared
from lit_shift.data.reading import cores
from lit_shift.data.samples import Samples
from lit_shift.data.sampling import EpochSampler
from lit_shift.data.torch_loader import torch_loader
from lit_shift.preprocessing.record import Preprocessing
from lit_shift.preprocessing.transforms import Transform

LoaderName = Literal["auto", "ffcv", "torch"]


class _Stamp(tuple):
    """A file's path, size and time of change."""

    @classmethod
    def of(cls, path: Path) -> "_Stamp":
        stat = path.stat() if path.exists() else None
        return cls((os.path.abspath(path), stat and (stat.st_size, stat.st_mtime_ns)))


class RecipeDataModule(LightningDataModule):
    """`root` is the user's files, or a folder that `lit-shift prepare` has made of them.

    A subclass gives `kind`, `inspect`, `load`, `preprocessing`, `transform` and `sources`. The
    splits are `train`, `val` and perhaps `test`; without that, testing uses `val`.
    """

    kind: ClassVar[str]
    stored_options: ClassVar[tuple[str, ...]]  # which a checkpoint keeps for the command line
    jpeg_quality: int | None = None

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
        self._lease: object = None
        self.followed = Preprocessing()
        self._loaded_as: dict[str, Any] | None = None  # the `storage` of the samples in `_splits`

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

    def sources(self) -> Iterable[Any]:
        """The files, as paths, and the settings on which the prepared data depend."""
        raise NotImplementedError

    def label_files(self) -> list[Path]:
        """Files whose change outdates prepared data, though `sources` gives only their labels."""
        return []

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
        if not self.is_prepared and (storage := self.storage()) != self._loaded_as:
            self._loaded_as = storage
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
                splits[name] = {"samples": len(samples.labels), "bytes": path.stat().st_size}
            record = {"kind": self.kind, **self.facts, **self.storage(), "splits": splits}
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

        sources = self._stamped_sources()
        stamps = [s for s in (*sources, *map(_Stamp.of, self.label_files())) if type(s) is _Stamp]
        folder = cache.copy_path(self.kind, self.root, stamps, self._digest(sources))
        self._lease = cache.Lease(folder)
        cache.remove_outdated(folder)
        self.prepare(folder)
        return folder

    def _stamped_sources(self) -> list[Any]:
        return [_Stamp.of(s) if isinstance(s, Path) else s for s in self.sources()]

    def _digest(self, sources: list[Any]) -> str:
        digest = hashlib.sha256(repr((prepared.FORMAT, self.jpeg_quality)).encode())
        for source in sources:
            digest.update(repr(source).encode())
        return digest.hexdigest()[:20]

    def fingerprint(self) -> str:
        return self._digest(self._stamped_sources())

    def _workers(self, processes: int) -> int:
        most = max(cores() // processes, 1)
        return min(most, 16) if self.num_workers is None else min(self.num_workers, most)

    def train_dataloader(self) -> Any:
        return self._loader("train")

    def val_dataloader(self) -> Any:
        return self._loader("val")

    def test_dataloader(self) -> Any:
        return self._loader("test" if "test" in self.facts["splits"] else "val")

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
            make: Any = partial(FfcvLoader, lease=self._lease)
            source, size = (
                prepared.checked_file(folder, record, split),
                record["splits"][split]["samples"],
            )
        else:
            make, source = torch_loader, self.split(split)
            size = len(source.labels)
        if size < world_size:
            raise InputError(f"the {split} split has {size} samples for {world_size} devices")
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0))  # set by seed_everything
        sampler = EpochSampler(size, split == "train", seed, world_size, rank)
        # A resumed trainer starts its first iterator before it tells the sampler the epoch.
        progress: Any = trainer and trainer.fit_loop.epoch_progress.current
        sampler.set_epoch(progress.processed if progress else 0)
        sampler.repeats = bool(getattr(trainer, "overfit_batches", 0))
        workers = self._workers(trainer.num_devices if trainer else 1)
        loader = make(source, self.transform(), sampler, self.batch_size // world_size, workers)
        if split != "train" and getattr(loader, "is_lossy", False):
            warnings.warn(
                f"the {split} split of {self.root} is stored as JPEG, so its accuracy may differ "
                "from what `predict` gives for the photos; prepare them again",
                stacklevel=1,
            )
        return loader
