"""CIFAR-100's official Python and binary archives, packed or unpacked."""

import io
import pickle
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch

from lit_shift._errors import InputError
from lit_shift.data.samples import Split

PIXELS = 3 * 32 * 32
LARGEST_MEMBER = 1 << 30  # the official training file has 155 MB


class _Recorded:
    """Stands in for NumPy's classes: it keeps what the pickle says, and does nothing with it."""

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _DataUnpickler(pickle.Unpickler):
    """Builds plain values only, so a file cannot run code."""

    def find_class(self, module: str, name: str) -> Callable[..., Any]:
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Recorded
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes in protocol 2
            return lambda text, _: text.encode("latin1")
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not CIFAR-100 data")


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _unpickle(data: bytes) -> dict[str, Any]:
    fields = _DataUnpickler(io.BytesIO(data), encoding="bytes").load()
    return {_text(key): value for key, value in fields.items()}


def _parse_python(data: bytes, meta: bytes) -> tuple[np.ndarray, np.ndarray, list[str]]:
    fields = _unpickle(data)
    _, shape, dtype, fortran, raw = fields["data"].state
    if _text(dtype.args[0]) != "u1" or shape[1:] != (PIXELS,):
        raise ValueError(f"its images are not rows of {PIXELS} bytes")
    images = np.frombuffer(raw, np.uint8).reshape(shape, order="F" if fortran else "C")
    names = [_text(name) for name in _unpickle(meta)["fine_label_names"]]
    return images, np.array(fields["fine_labels"], np.int64), names


def _parse_binary(data: bytes, names: bytes) -> tuple[np.ndarray, np.ndarray, list[str]]:
    if len(data) % (2 + PIXELS):
        raise ValueError(f"its {len(data)} bytes are not whole records of {2 + PIXELS}")
    records = np.frombuffer(data, np.uint8).reshape(-1, 2 + PIXELS)
    return records[:, 2:], records[:, 1].astype(np.int64), names.decode("utf-8-sig").split()


def _members(source: Path, names: set[str]) -> dict[str, bytes]:
    if source.is_dir():
        return {name: (source / name).read_bytes() for name in names if (source / name).is_file()}
    found = {}
    with tarfile.open(source) as archive:
        for member in archive:
            if member.size > LARGEST_MEMBER:
                raise ValueError(f"its {member.name} is larger than {LARGEST_MEMBER} bytes")
            name = PurePosixPath(member.name).name
            if name in names and member.isfile() and (file := archive.extractfile(member)):
                found[name] = file.read()
        # gzip checks its checksum only at the end of the stream, which tar stops short of.
        while archive.fileobj and archive.fileobj.read(1 << 20):
            pass
    return found


def read_archive(source: Path, split: str) -> Split:
    layouts = {
        (split, "meta"): _parse_python,
        (f"{split}.bin", "fine_label_names.txt"): _parse_binary,
    }
    try:
        members = _members(source, {name for names in layouts for name in names})
        names = next((names for names in layouts if set(names) <= set(members)), None)
        if names is None:
            raise ValueError("it has neither " + " nor ".join(" and ".join(n) for n in layouts))
        images, labels, classes = layouts[names](*(members[name] for name in names))
        if len(labels) == 0 or labels.shape != images.shape[:1]:
            raise ValueError(f"it has {len(images)} images and {len(labels)} labels")
        if labels.min() < 0 or labels.max() >= len(classes):
            raise ValueError(f"it has labels outside 0 to {len(classes) - 1}")
    except (
        *(OSError, EOFError, tarfile.TarError, zlib.error, pickle.UnpicklingError),
        *(ValueError, TypeError, LookupError, AttributeError),  # a pickle of something else
    ) as error:
        raise InputError(f"cannot read CIFAR-100 from {source}: {error}") from error
    return Split(torch.from_numpy(images.copy()).view(-1, 3, 32, 32), torch.tensor(labels), classes)
