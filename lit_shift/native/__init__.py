"""Builds, caches and loads the kernels in ops/, and picks the back end."""

from lit_shift.native.backend import (
    allows_tf32,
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
    "allows_tf32",
    "available",
    "kernels",
    "on_gpu",
    "runs_elsewhere",
    "serves",
    "working_type",
]
