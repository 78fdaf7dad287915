"""What tells a file's content from others, read once and then remembered in the cache folder.

As in git's index, a file is read again when its size, inode or times have changed.
"""

import hashlib
import os
import time
import uuid
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from tqdm import tqdm

from lit_shift._errors import InputError
from lit_shift.data.reading import chunks
from lit_shift.native.build import cache_root
from lit_shift.preprocessing.deep_pixels import extent, is_deep
from lit_shift.preprocessing.images import opened

# `low` and `high` are the extent of a deep grey image, and otherwise NaN.
ENTRY = np.dtype([("stamp", "i8"), ("id", "i8"), ("low", "f8"), ("high", "f8")])
SETTLED_NS = 2 * 10**9  # a file system's clock may tick as slowly as this


def content_id(data: Any) -> int:
    """The first 64 bits of these bytes' SHA-256."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "big", signed=True)


def stamp(path: bytes | Path, name: bytes = b"") -> int:
    """Changes with the file. It is 0 while a further change might not show."""
    try:
        stat = os.stat(path)
    except OSError:
        return 0
    if 0 <= time.time_ns() - stat.st_ctime_ns < SETTLED_NS:
        return 0
    return hash((zlib.crc32(name), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


def _place(source: Path) -> Path:
    return cache_root() / "index" / f"{content_id(os.fsencode(source.resolve())) % 2**64:016x}.npy"


def recall(source: Path, dtype: np.dtype) -> np.ndarray:
    with suppress(OSError, ValueError, EOFError):
        if (known := np.load(_place(source))).dtype == dtype:
            return known
    return np.zeros(0, dtype)


def remember(source: Path, known: np.ndarray) -> None:
    """Where the cache folder cannot be written, the next run reads the files again."""
    place = _place(source)
    with suppress(OSError):
        place.parent.mkdir(parents=True, exist_ok=True)
        np.save(draft := place.with_name(f".{uuid.uuid4().hex}.npy"), known)
        draft.replace(place)


def _entry(name: bytes) -> tuple[int, float, float]:
    """A fault is left to whatever reads the pixels, which names it."""
    path, number, ends = Path(os.fsdecode(name)), content_id(name), (np.nan, np.nan)
    with suppress(OSError, InputError):
        number = content_id(path.read_bytes())
        with opened(path) as image:
            ends = extent(image) if is_deep(image) else ends
    return number, *ends


def _entries(paths: np.ndarray, indices: Tensor) -> list[tuple[int, float, float]]:
    return [_entry(bytes(path)) for path in paths[indices.numpy()]]


def index(folder: Path, paths: np.ndarray, workers: int) -> np.ndarray:
    """An `ENTRY` for each of these encoded paths, which lie in `folder`."""
    entries, known = np.zeros(len(paths), ENTRY), recall(folder, ENTRY)
    top = len(os.fsencode(folder / "_")) - 1
    entries["stamp"] = stamps = np.array([stamp(path, path[top:]) for path in paths.tolist()])
    is_known = np.isin(stamps, known["stamp"])
    entries[is_known] = known[np.searchsorted(known["stamp"], stamps[is_known])]
    if len(new := np.flatnonzero(~is_known)):
        parts = chunks(partial(_entries, paths[new]), len(new), workers)
        found = (entry for part in parts for entry in part)
        for place, entry in zip(
            new, tqdm(found, "Indexing", len(new), False, unit=" photos", delay=2), strict=True
        ):
            entries[place] = (stamps[place], *entry)
        order = np.argsort(stamps)
        remember(folder, entries[order[stamps[order] != 0]])
    return entries
