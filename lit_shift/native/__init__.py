"""Builds, caches and loads the kernels in ops/, and picks the back end."""

from lit_shift._errors import KernelError
from lit_shift.native.backend import (
    allows_tf32,
    available,
    backend_for,
    compute_dtype,
    has_kernels,
    is_recorded,
    is_tracing,
    kernels,
    uses_cuda_kernels,
)

__all__ = [
    "KernelError",
    "allows_tf32",
    "available",
    "backend_for",
    "compute_dtype",
    "has_kernels",
    "is_recorded",
    "is_tracing",
    "kernels",
    "uses_cuda_kernels",
]
