"""Runs the whole-network kernels on a small, ragged input against the layers."""

import copy
from typing import Any

import timm
import torch
from torch import Tensor, nn

from lit_shift import native
from lit_shift.compiler.optimize import optimize_for_inference
from lit_shift.models.addressnet import shuffle_block

TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 0.03, torch.float16: 4e-3}


def _models(cuda_kernels: bool) -> list[nn.Module]:
    """On a GPU, a copied shift and the classifier are kernels of their own."""
    shape = {"stages": [(24, 2, 1), (48, 2, 2)], "num_classes": 0, "global_pool": ""}
    other = {"stages": [(24, 1, 2)], "num_classes": 11, "block": shuffle_block}
    settings: list[Any] = [shape, other] if cuda_kernels else [shape]
    return [timm.create_model("enhanced_addressnet_20", device="cpu", **own) for own in settings]


def _error(model: nn.Module, x: Tensor, dtype: torch.dtype) -> Tensor:
    expected = copy.deepcopy(model).double().eval()(x.double())
    fast = optimize_for_inference(model, dtype=dtype)
    fast(-x)  # on a GPU, the second call replays a graph
    return (fast(x) - expected).norm() / expected.norm()


@torch.no_grad()
def network_faults(device: torch.device | str = "cpu") -> list[str]:
    """The types in which `optimize_for_inference` is wrong on this device, with their errors."""
    cuda_kernels = native.uses_cuda_kernels(torch.empty(0, device=device))
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        models = [model.to(device) for model in _models(cuda_kernels)]
        x = torch.randn((2, 3, 5, 6) if cuda_kernels else (3, 3, 13, 14), device="cpu").to(device)
    faults = []
    for dtype, tolerance in TOLERANCE.items():
        if dtype == torch.float32 and cuda_kernels and native.allows_tf32():
            tolerance = TOLERANCE[torch.float16]  # TF32 has as many digits
        error = torch.stack([_error(model, x, dtype) for model in models]).max()
        if not error < tolerance:
            faults.append(f"network ({str(dtype).removeprefix('torch.')}, {error:.1e})")
    return faults
