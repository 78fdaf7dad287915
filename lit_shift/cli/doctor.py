"""`lit-shift doctor`: builds the kernels, checks them, and says what is in use, or why not."""

import argparse
import platform
import sys
from collections.abc import Callable
from functools import partial
from typing import cast

import torch

from lit_shift import __version__
from lit_shift.compiler import comparison
from lit_shift.native import KernelError, backend, loaders


def _say(topic: str, text: str) -> None:
    print(f"{topic + ':':17}{text}", flush=True)


def _loads(topic: str, device_type: str) -> bool:
    try:
        path = backend.LOADERS[device_type].load()
    except KernelError as error:
        fallback = "none" if backend.requested() == "native" else "reference (plain PyTorch)"
        _say(topic, f"{fallback}, because {error}")
        return False
    _say(topic, f"native, from {path}")
    return True


def _agrees(name: str, faults: Callable[[], list[str]]) -> bool:
    try:
        wrong = ", ".join(faults())
    except RuntimeError as error:
        _say(f"Check {name}", f"FAILED: {error}")
        return False
    _say(f"Check {name}", f"WRONG in {wrong}" if wrong else "agrees with the reference")
    return not wrong


def _cpu_is_sound() -> bool:
    # A cache that is filled ahead of time may be used on another processor.
    cast(loaders.CpuLoader, backend.LOADERS["cpu"]).builds_all = True
    if not _loads("CPU back end", "cpu"):
        return False
    _say("Instruction set", backend.instruction_set())
    verdicts = []
    for name in backend.supported_instruction_sets():
        with backend.using_instruction_set(name):
            verdicts.append(_agrees(name, partial(comparison.faults, torch.device("cpu"))))
    return all(verdicts)


def _cuda_is_sound(build_anyway: bool) -> bool:
    devices = range(torch.cuda.device_count())
    if not devices:
        _say("GPUs", "none visible")
    if (devices or build_anyway) and not _loads("CUDA back end", "cuda"):
        return False
    loader = cast(loaders.CudaLoader, backend.LOADERS["cuda"])
    verdicts = [_agrees(f"cuda:{index}", partial(loader.faults, index)) for index in devices]
    return all(verdicts)


def run(options: argparse.Namespace) -> None:
    if options.benchmark and backend.requested() == "reference":
        sys.exit("lit-shift: error: --benchmark times the kernels; unset LIT_SHIFT_BACKEND")
    _say("lit_shift", __version__)
    _say("torch", f"{torch.__version__}, {torch.get_num_threads()} threads, {platform.machine()}")
    if backend.requested() == "reference":
        _say("Back end", "reference (plain PyTorch), because LIT_SHIFT_BACKEND=reference")
    elif not _cpu_is_sound() & _cuda_is_sound(options.cuda):
        sys.exit("Until that is mended, LIT_SHIFT_BACKEND=reference runs without the kernels.")
    elif options.benchmark:
        from lit_shift.cli import doctor_benchmark

        doctor_benchmark.run()
