"""Ids, which tell samples apart by their content. They are remembered in the cache folder.

As in git's index, a file is read again when its size, inode or times have changed.
"""

import hashlib
import os
import time
import uuid
import zlib
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from torch import Tensor
from tqdm import tqdm

from lit_shift._errors import InputError
from lit_shift.data.reading import chunks
from lit_shift.data.samples import content_id, ids_of_rows
from lit_shift.native.build import cache_root
from lit_shift.preprocessing.deep_pixels import extent, is_deep
from lit_shift.preprocessing.images import opened

# `low` and `high` are the extent of a deep grey image, and otherwise NaN.
ENTRY = np.dtype([("stamp", "i8"), ("id", "i8"), ("low", "f8"), ("high", "f8")])
SETTLED_NS = 2 * 10**9  # a file system's clock may tick as slowly as this


def _stamp(path: bytes | Path, name: bytes = b"") -> int:
    """Changes with the file. It is 0 while a further change might not show."""
    try:
        stat = os.stat(path)
    except OSError:
        return 0
    if 0 <= time.time_ns() - stat.st_ctime_ns < SETTLED_NS:
        return 0
    return hash((zlib.crc32(name), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


def _place(source: Path) -> Path:
    name = hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:20]
    return cache_root() / "index" / f"{name}.npy"


def _recall(source: Path, dtype: Any) -> np.ndarray:
    with suppress(OSError, ValueError, EOFError):
        if (known := np.load(_place(source))).dtype == dtype:
            return known
    return np.zeros(0, dtype)


def _remember(source: Path, known: np.ndarray) -> None:
    """Where the cache folder cannot be written, the next run reads the files again."""
    place = _place(source)
    draft = place.with_name(f".{uuid.uuid4().hex}.npy")
    with suppress(OSError):
        try:
            place.parent.mkdir(parents=True, exist_ok=True)
            np.save(draft, known)
            draft.replace(place)
        finally:
            draft.unlink(missing_ok=True)


def index_rows(path: Path, array: np.ndarray) -> np.ndarray:
    """The id of each row of `array`, which is mapped from `path`."""
    stamp, known = _stamp(path), _recall(path, np.int64)
    if not stamp or known[:1].tolist() != [stamp]:
        _remember(path, known := np.append(stamp, ids_of_rows(array)))
    return known[1:]


def _entry(name: bytes) -> tuple[int, float, float]:
    """A fault is left to whatever reads the pixels, which names it."""
    path, number, ends = Path(os.fsdecode(name)), content_id([name]), (np.nan, np.nan)
    with suppress(OSError, InputError):
        with path.open("rb") as file:
            number = content_id(iter(partial(file.read, 1 << 20), b""))
        with opened(path) as image:
            ends = extent(image) if is_deep(image) else ends
    return number, *ends


def _entries(paths: np.ndarray, indices: Tensor) -> list[tuple[int, float, float]]:
    return [_entry(path) for path in paths[indices.numpy()].tolist()]


def _look_up(folder: Path, paths: np.ndarray, stamps: np.ndarray, workers: int) -> np.ndarray:
    entries, known = np.zeros(len(paths), ENTRY), _recall(folder, ENTRY)
    is_known = np.isin(stamps, known["stamp"])
    entries[is_known] = known[np.searchsorted(known["stamp"], stamps[is_known])]
    if len(new := np.flatnonzero(~is_known)):
        parts = chunks(partial(_entries, paths[new]), len(new), workers)
        found = (entry for part in parts for entry in part)
        shown = tqdm(found, f"Hashing {folder}", len(new), leave=False, unit=" files", delay=2)
        for place, entry in zip(new, shown, strict=True):
            entries[place] = (stamps[place], *entry)
        order = np.argsort(stamps)
        _remember(folder, entries[order[stamps[order] != 0]])
    return entries


def index(folder: Path, paths: np.ndarray, workers: int) -> np.ndarray:
    """An `ENTRY` for each of these encoded paths in `folder`. One process hashes for all."""
    top = len(os.fsencode(folder / "_")) - 1
    stamps = np.fromiter((_stamp(path, path[top:]) for path in map(bytes, paths)), np.int64)
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(FileLock(_place(folder).with_suffix(".lock")))
        return _look_up(folder, paths, stamps, workers)
