"""Decides, call by call, between the native kernels and plain PyTorch."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lit_shift._errors import KernelError
from lit_shift._torch_private import has_dispatch_mode, is_exporting, is_transforming
from lit_shift.native import loaders
from lit_shift.native.loaders import INSTRUCTION_SETS, setting

BACKENDS = ("auto", "native", "reference")
PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None)})
LOADERS: dict[str, loaders.Loader] = {"cpu": loaders.CpuLoader(), "cuda": loaders.CudaLoader()}


def requested() -> str:
    return setting("LIT_SHIFT_BACKEND", BACKENDS, default="auto")


def kernels(where: Tensor | torch.device | None = None) -> Any:
    """The raw kernels of `schemas` for a device, a tensor's or the CPU, built on first use."""
    device = where.device if isinstance(where, Tensor) else where
    LOADERS["cpu" if device is None else device.type].load()
    return torch.ops.lit_shift_kernels


def use_cuda_library(device_type: str, path: Path) -> None:
    """Sends this type of device to a given build of ops/cuda/, without the first-use check."""
    LOADERS[device_type] = loaders.UncheckedLoader(path)


@torch.compiler.assume_constant_result
def available(device_type: str, index: int | None = None) -> bool:
    """Whether tensors on this device, by default the current one, go to the native kernels."""
    backend = requested()
    if backend == "reference" or device_type == "meta":
        return False
    if device_type not in LOADERS:
        if backend == "native":
            raise KernelError(f"LIT_SHIFT_BACKEND=native, but there are no {device_type} kernels")
        return False
    loader = LOADERS[device_type]
    try:
        loader.make_ready(index)
    except KernelError as error:
        if backend == "native":
            raise
        if not loader.warned:
            loader.warned = True
            advice = "Using plain PyTorch, which is several times slower. See `lit-shift doctor`."
            warnings.warn(f"{error}\n{advice}", RuntimeWarning, stacklevel=2)
        return False
    return True


def has_built_cpu_kernels() -> bool:
    """For work that is as right without them, and would not repay compiling them."""
    return LOADERS["cpu"].has_cpu_build() and available("cpu")


@torch.compiler.assume_constant_result
def _has_cuda_kernels(device_type: str) -> bool:
    return isinstance(LOADERS.get(device_type), loaders.CudaLoader)


def uses_cuda_kernels(x: Tensor) -> bool:
    """Whether the kernels for `x` are those of ops/cuda/."""
    return _has_cuda_kernels(x.device.type)


def is_on_gpu(x: Tensor) -> bool:
    """Whether the host must not read its values. The emulator's tensors count too."""
    return not x.is_cpu or uses_cuda_kernels(x)


def backend_for(x: Tensor) -> str:
    """What runs on the device of `x`: "cpu" for ops/cpu/, "cuda" for ops/cuda/, or "reference"."""
    if x.device.type not in LOADERS or not available(x.device.type, x.device.index):
        return "reference"
    return "cuda" if uses_cuda_kernels(x) else "cpu"


def compute_dtype(x: Tensor, wanted: torch.dtype) -> torch.dtype:
    """The type in which the kernels for `x` take data of type `wanted`."""
    return (
        wanted
        if uses_cuda_kernels(x) and wanted in (torch.bfloat16, torch.float16)
        else torch.float32
    )


def allows_tf32() -> bool:
    """Whether torch's setting lets float32 convolutions on a GPU round their operands to TF32."""
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def is_tracing(x: Tensor) -> bool:
    """Whether ops on `x` are being recorded by FX, a trace or an export."""
    return isinstance(x, torch.fx.Proxy) or torch.jit.is_tracing() or is_exporting()


def is_recorded(*operands: Tensor | None) -> bool:
    """Whether a compiler, a mode or a subclass sees an op on these.

    Only those need a custom op's wrappers, which take as long as copying a megabyte.
    """
    if torch.compiler.is_compiling() or has_dispatch_mode():
        return True
    return not PLAIN_TYPES.issuperset(map(type, operands))


def has_kernels(x: Tensor) -> bool:
    """Whether an op on `x` goes to the native kernels.

    Graphs that will run elsewhere, and the transforms that a custom op does not support, get plain
    PyTorch.
    """
    if is_tracing(x) or is_transforming():
        return False
    if x.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return False
    device = x.device
    return available(device.type, device.index)


def instruction_set() -> str:
    return INSTRUCTION_SETS[kernels().current_isa()]


def supported_instruction_sets() -> tuple[str, ...]:
    return INSTRUCTION_SETS[: kernels().best_isa() + 1]


@contextmanager
def using_instruction_set(name: str) -> Iterator[None]:
    """Switches the whole process to another instruction set, for checks and benchmarks."""
    before = kernels().current_isa()
    kernels().select_isa(INSTRUCTION_SETS.index(name))
    try:
        yield
    finally:
        kernels().select_isa(before)
