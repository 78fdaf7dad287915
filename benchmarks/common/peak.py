"""An x86 processor's multiply-add peak, and the multiply-adds that a network needs."""

import copy
import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from lit_shift.models.blocks import AddressBlock
from lit_shift.native.backend import instruction_set

STEPS = 500_000  # about a millisecond, so that interruptions hit it as rarely as they hit a network
FLAGS = {"avx512": ["-DLANES=16", "-mavx512f"], "avx2": ["-DLANES=8", "-mavx2", "-mfma"]}


def peak_loop() -> tuple[Callable[[], object], float]:
    """A call that keeps every thread at its peak, and the multiply-adds that it does."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".cpp"), Path(folder, "peak.so")
        options = ["-O2", "-shared", "-fPIC", "-fopenmp", "-ffp-contract=fast"]
        options += FLAGS[instruction_set()]
        subprocess.run(["g++", *options, source, "-o", library], check=True)
        loop = ctypes.CDLL(str(library)).multiply_adds
    loop.restype, loop.argtypes = ctypes.c_double, [ctypes.c_long, ctypes.c_int]
    run = partial(loop, STEPS, torch.get_num_threads())
    return run, run()


def needed_multiply_adds(model: nn.Module, x: Tensor) -> float:
    """Without the part of a strided block's first convolution that nothing reads."""
    model, counts = copy.deepcopy(model), []
    strides = {m.conv1: m.stride for m in model.modules() if isinstance(m, AddressBlock)}
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.register_forward_hook(
                lambda m, _, y: counts.append(
                    y.numel() * m.weight[0].numel() / strides.get(m, 1) ** 2
                )
            )
    model(x)
    return sum(counts)
