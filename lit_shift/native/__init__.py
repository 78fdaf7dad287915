"""Builds, caches and loads the kernels in ops/, and picks the back end."""

from lit_shift.native.backend import (
    available,
    kernels,
    on_gpu,
    runs_elsewhere,
    serves,
    working_type,
)
from lit_shift.native.loaders import KernelError

__all__ = [
    "KernelError",
    "available",
    "kernels",
    "on_gpu",
    "runs_elsewhere",
    "serves",
    "working_type",
]
