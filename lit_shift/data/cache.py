"""The copies that are prepared for FFCV unasked: who uses one, and when it is removed.

A copy is named `<data set>-<state of its files>-<digest>`. Each user holds a shared lock on
the file `.<copy>.use`, which the system releases however the process ends.
"""

import fcntl
import hashlib
import os
import shutil
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from lit_shift._errors import InputError
from lit_shift.native.build import cache_root


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:6], "big")


def _beside(copy: Path, suffix: str) -> Path:
    return copy.with_name(f".{copy.name}.{suffix}")


def copy_path(kind: str, root: Path, contents: str, digest: str) -> Path:
    """Other `contents` outdate a copy. Other settings, which are in `digest` too, do not."""
    data_set, state = _digest(os.path.abspath(root)), _digest(contents)
    return cache_root() / "data" / f"{kind}-{data_set:012x}-{state:012x}-{digest}"


class Lease:
    """Keeps a copy from being removed, for as long as this object lives."""

    def __init__(self, copy: Path) -> None:
        self.copy = copy
        try:
            copy.parent.mkdir(parents=True, exist_ok=True)
            while True:
                lock = os.open(_beside(copy, "use"), os.O_RDWR | os.O_CREAT, 0o666)
                weakref.finalize(self, os.close, lock)
                with suppress(OSError):  # where there are no locks, nothing is removed either
                    fcntl.flock(lock, fcntl.LOCK_SH)
                if os.fstat(lock).st_nlink:  # or else it was removed while we waited
                    break
        except OSError as error:
            raise InputError(f"cannot write {copy}: {error.strerror or error}") from error

    def __reduce__(self) -> tuple[Any, ...]:
        return Lease, (self.copy,)


def remove_outdated(current: Path) -> None:
    """Removes the unused copies that were made when this data set's files were different."""
    data_set, state, _ = current.name.rsplit("-", 2)
    for use in current.parent.glob(f".{data_set}-*.use"):
        copy = use.with_name(use.stem.removeprefix("."))
        if copy.name.startswith(f"{data_set}-{state}-"):
            continue
        with suppress(OSError), use.open("rb+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.fstat(lock.fileno()).st_nlink:  # another process was first
                continue
            shutil.rmtree(draft := _beside(copy, "draft"), ignore_errors=True)
            if copy.exists():  # renamed first, so that half a copy is never taken for a whole one
                shutil.rmtree(copy.rename(draft))
            _beside(copy, "lock").unlink(missing_ok=True)
            use.unlink()
