"""A prepared data set: a folder of .beton files, and the record that vouches for them."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from lit_shift._errors import InputError, check_format

RECORD, FORMAT = "lit_shift.json", 3


def read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_text("utf-8-sig"))
        version = int(record["format"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"cannot read the record {path}: {error}") from error
    check_format(path, version, FORMAT)
    return record


def write_record(path: Path, record: dict[str, Any]) -> None:
    """All or nothing."""
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("w", encoding="utf-8") as file:
        json.dump({"format": FORMAT, **record}, file, indent=1)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def checked_file(folder: Path, record: dict[str, Any], split: str) -> Path:
    """FFCV reads a cut-off file without complaint, and returns wrong pixels."""
    path, expected = folder / f"{split}.beton", record["splits"][split]["bytes"]
    size = path.stat().st_size if path.exists() else 0
    if size != expected:
        raise InputError(f"{path} has {size} bytes and should have {expected}; prepare it again")
    return path


def _array(path: Path) -> np.ndarray:
    try:
        return np.load(path)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"cannot read the array {path}: {error}") from error


def read_tags(folder: Path, split: str) -> np.ndarray:
    """A .beton file holds one label for each sample, so lists of them lie beside it."""
    count = read_record(folder / RECORD)["splits"][split]["samples"]
    tags = _array(path := folder / f"{split}_tags.npy")
    if (tags.shape[:-1], tags.dtype) != ((count,), np.int64):
        raise InputError(f"{path} should list the tags of {count} samples; prepare it again")
    return tags


def read_ids(folder: Path, split: str, count: int) -> np.ndarray | None:
    """Of the samples that a split was made of. Formats 1 and 2 have none."""
    if not (path := folder / f"{split}_ids.npy").exists():
        return None
    ids = _array(path)
    if (ids.shape, ids.dtype) != ((count,), np.int64):
        raise InputError(f"{path} should hold an int64 for each of {count} samples; remove it")
    return ids


@contextmanager
def writing(folder: Path) -> Iterator[Path | None]:
    """A hidden folder that becomes `folder` at the end; or None if that is prepared already."""
    draft = folder.with_name(f".{folder.name}.draft")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            if (folder / RECORD).exists():
                yield None
                return
            shutil.rmtree(draft, ignore_errors=True)  # left by a process that was killed
            draft.mkdir()
            try:
                yield draft
                for file in draft.iterdir():
                    with file.open("rb+") as written:
                        os.fsync(written.fileno())
                draft.replace(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror or error}") from error
