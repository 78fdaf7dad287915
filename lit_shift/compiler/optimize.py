"""Picks the fastest way to run a model on its device."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from lit_shift import native
from lit_shift._errors import InputError
from lit_shift.compiler.cpu import CpuBackbone, CpuRunner
from lit_shift.compiler.cuda import CudaRunner
from lit_shift.compiler.folding import FoldedNetwork, fold
from lit_shift.compiler.reference import ReferenceRunner
from lit_shift.compiler.runner import Runner

RUNNERS: dict[str, Callable[[nn.Module, FoldedNetwork, torch.dtype], Runner]] = {
    "cpu": CpuRunner,
    "cuda": CudaRunner,
    "reference": ReferenceRunner,
}


def optimize_for_inference(
    model: nn.Module,
    *,
    dtype: torch.dtype = torch.float32,
    calibration: Iterable[Any] | None = None,
) -> nn.Module:
    """A new module that computes what `model` does in eval mode, with the least latency.

    It takes any batch and image size, from any thread, and returns float32. It holds a copy of the
    weights as they are now, and cannot be trained, moved or saved.

    - The head may be anything. One that is not average pooling and a linear layer runs as it is,
      one call at a time. On a GPU, a backbone runs as a float32 copy of the model.
    - On a CPU, a sample's result is the same, bit for bit, in any batch and on any number of
      threads. The module works in a forked child too; a GPU needs `spawn`.
    - On a GPU, it uses the current stream and never waits. It keeps a CUDA graph for each of the
      last eight small shapes. You can capture it in your own graph if you keep the module alive.
    - In int8, values beyond the calibrated range saturate. A few calibration images that reach far
      beyond the others, as unnormalised ones do, are left out of the ranges.

    Args:
        model: One built on shifts, on the device on which it will run. It may be a backbone
            of `features_only=True`.
        dtype: `torch.bfloat16`, on a GPU `torch.float16`, or on a CPU `torch.int8`, computes in
            that type where the hardware and the model allow it. The result's `dtype` says which
            type is in use.
        calibration: For `torch.int8`: batches of images like those that the model will see, from
            which each layer's range is measured. A batch is a tensor, or a sequence that starts
            with one. All are read, once. A tensor alone is one batch.

    Returns:
        A module from `[batch, channels, height, width]` images to what `model` returns.

    Raises:
        ValueError: If `dtype` is another type, the model is not built on shifts, or one of
            its layers is hooked, pruned or replaced. The message names the layer. Also if
            `calibration` is missing, empty, constant or not finite, or comes with another type;
            and if the int8 model is far from float32 on those images.
    """
    if dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.int8):
        raise InputError(f"dtype must be torch.float32, bfloat16, float16 or int8, got {dtype}")
    if dtype == torch.int8 and calibration is None:
        raise InputError("dtype=torch.int8 needs calibration=, some batches of typical images")
    if dtype != torch.int8 and calibration is not None:
        raise InputError(f"calibration is only for dtype=torch.int8, and dtype is {dtype}")
    source: Any = model
    with torch.inference_mode(False), torch.no_grad():
        network = fold(model)
        backend = native.backend_for(source.stem.conv.weight)
        if network.levels:
            backbone = CpuBackbone if backend == "cpu" else ReferenceRunner
            return backbone(model, network, torch.float32 if dtype == torch.int8 else dtype)
        if calibration is not None and backend == "cpu":
            return CpuRunner(model, network, dtype, calibration)
        return RUNNERS[backend](model, network, torch.float32 if dtype == torch.int8 else dtype)


def optimized_if_ours(model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    """Any other network is returned as it is."""
    try:
        return optimize_for_inference(model, dtype=dtype or torch.float32)
    except InputError:
        return model
