"""Compares every kernel with its reference, for `doctor` and for a CUDA build's first use."""

import torch

from lit_shift import native
from lit_shift.compiler.self_check import network_faults
from lit_shift.functional import self_check


def faults(device: torch.device) -> list[str]:
    """The ops that are wrong on this device, found in this process."""
    found = self_check.faults(device)
    with self_check.using_tf32(False):
        found += network_faults(device)
    if native.uses_cuda_kernels(torch.empty(0, device=device)):
        with self_check.using_tf32(True):
            found += [f"{fault} with TF32 allowed" for fault in network_faults(device)]
    return found
