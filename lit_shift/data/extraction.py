"""Writes the features of class folders, in constant memory, and goes on where it was stopped.

Rows are appended to each .npy file behind room for its header, which is written last. The record
says `complete` only after that. A stopped run's whole chunks are kept.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor
from tqdm import tqdm

from lit_shift._errors import InputError
from lit_shift.data import prepared
from lit_shift.data.features import RECORD
from lit_shift.data.image_files import ImageFiles
from lit_shift.data.image_folder import ImageFolderDataModule
from lit_shift.data.reading import CHUNK, chunks, cores
from lit_shift.preprocessing.extractor import Extractor

HEADER = 128  # NumPy pads a plain array's header to this


def _features(images: ImageFiles, extractor: Extractor, begin: int) -> Iterator[Tensor]:
    """If it may, each thread takes its photos through the network too, so that none waits."""
    read, count = images.read_with_excess, len(images.labels)
    if extractor.may_split:
        threads = torch.get_num_threads()
        return chunks(lambda indices: extractor(*read(indices)), count, threads, begin, True)
    return (extractor(*chunk) for chunk in chunks(read, count, min(cores() - 1, 8), begin))


def _write_features(path: Path, images: ImageFiles, extractor: Extractor) -> None:
    count = len(images.labels)
    width = extractor(*images.read_with_excess(torch.tensor([0]))).size(1)
    path.touch()
    done = min(max(path.stat().st_size - HEADER, 0) // (2 * width) // CHUNK * CHUNK, count)
    with (
        path.open("rb+") as file,
        tqdm(None, path.name, count, initial=done, unit=" images") as bar,
    ):
        file.truncate(HEADER + 2 * width * done)
        file.seek(0, os.SEEK_END)
        for rows in map(Tensor.half, _features(images, extractor, done)):
            if not rows.isfinite().all():
                name = images.path(bar.n + int((~rows.isfinite().all(1)).nonzero()[0]))
                raise InputError(f"the features of {name} do not fit in float16")
            file.write(rows.numpy().tobytes())
            bar.update(len(rows))
        file.flush()
        os.fsync(file.fileno())
        file.seek(0)
        header: Any = {"descr": "<f2", "fortran_order": False, "shape": (count, width)}
        np.lib.format.write_array_header_1_0(file, header)


def _extract(data: ImageFolderDataModule, extractor: Extractor, folder: Path) -> None:
    data.follow(extractor.preprocessing, is_trained=False)
    extractor.preprocessing = data.preprocessing()
    job: dict[str, Any]
    job = {"classes": data.classes, "extractor": extractor.spec(), "images": data.digest()}
    job["validates_on_test"] = data.validates_on_test
    if (folder / RECORD).exists():
        record = prepared.read_record(folder / RECORD)
        if any(record.get(key) != value for key, value in job.items()):
            is_older = record["format"] < prepared.FORMAT
            how = f"in format {record['format']}" if is_older else "with other images or settings"
            raise InputError(f"{folder} was begun {how}; choose another folder")
        if record["complete"]:
            return
    elif any(not path.name.startswith(".") for path in folder.iterdir()):
        raise InputError(f"{folder} is not empty")
    prepared.write_record(folder / RECORD, {**job, "complete": False})
    for split in data.facts["splits"]:
        images = data.load(split)
        images.exact = True  # a stored row is what `Predictor` computes for its photo
        np.save(folder / f"{split}_labels.npy", images.labels.numpy())
        np.save(folder / f"{split}_ids.npy", images.ids)
        _write_features(folder / f"{split}_features.npy", images, extractor)
    prepared.write_record(folder / RECORD, {**job, "complete": True})


def extract(data: ImageFolderDataModule, extractor: Extractor, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            _extract(data, extractor, folder)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror or error}") from error
