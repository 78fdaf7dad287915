"""Whether FFCV can be used, and why not."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from lit_shift._errors import InputError
from lit_shift.data.reading import cores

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


def _avoid_tbb_on_one_core() -> None:
    """TBB has no worker there for numba's first task. A fork loses it, and the exit then hangs."""
    import numba

    if cores() == 1 and numba.config.THREADING_LAYER == "default":
        numba.config.THREADING_LAYER = "workqueue"


@cache
def obstacle() -> str | None:
    if not importlib.util.find_spec("ffcv"):
        return "it is not installed"
    try:
        _avoid_tbb_on_one_core()
        with keeping_torch_threads():
            importlib.import_module("ffcv")
    except (ImportError, OSError) as error:
        return str(error)
    return None


def require(purpose: str) -> None:
    if cause := obstacle():
        raise InputError(f"{purpose} needs FFCV ({cause}). To install it: {INSTALL}")
