"""Whether FFCV can be used, and why not."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from lit_shift._errors import InputError

INSTALL = (
    "apt-get install g++ pkg-config libopencv-dev libturbojpeg0-dev libgl1 libglib2.0-0, "
    'and then, in lit_shift\'s folder, pip install ".[ffcv]"'
)


@contextmanager
def keeping_torch_threads() -> Iterator[None]:
    """FFCV sets torch's thread count when it is imported, and when a loader is made."""
    before = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(before)


@cache
def obstacle() -> str | None:
    try:
        with keeping_torch_threads():
            importlib.import_module("ffcv")
    except (ImportError, OSError) as error:
        return str(error)
    return None


def require(purpose: str) -> None:
    if cause := obstacle():
        raise InputError(f"{purpose} needs FFCV ({cause}). To install it: {INSTALL}")
