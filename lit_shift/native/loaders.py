"""Loads each device's library once, and remembers how that ended."""

import contextlib
import hashlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from lit_shift._errors import InputError
from lit_shift.native import build, schemas  # noqa: F401  (importing schemas declares the ops)

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")


class KernelError(RuntimeError):
    """The native kernels could not be built or loaded, or they give wrong results."""


def setting(name: str, choices: tuple[str, ...], default: str) -> str:
    value = os.environ.get(name, "").strip().lower() or default
    if value not in choices:
        raise InputError(f"{name} is {os.environ[name]!r}; use one of {', '.join(choices)}")
    return value


class _Once:
    """Makes the call once. Later calls return its result, or raise its error again."""

    def __init__(self, call: Callable[[], Any], what: str) -> None:
        self.call, self.what, self.lock = call, what, threading.Lock()
        self.done, self.result = False, None
        self.error: Exception | None = None

    def __call__(self) -> Any:
        if not self.done:
            with self.lock:
                if not self.done:
                    try:
                        self.result = self.call()
                    except InputError:
                        raise
                    except Exception as error:
                        self.error = error
                    self.done = True
        if self.error:
            raise KernelError(f"lit_shift's {self.what}: {self.error}") from self.error
        return self.result


class Loader:
    load: Callable[[], Path]
    warned = False

    def make_ready(self) -> None:
        self.load()


class CpuLoader(Loader):
    def __init__(self) -> None:
        self.load = _Once(self._load, "kernels are unavailable")

    def _load(self) -> Path:
        cap = setting("LIT_SHIFT_ISA", INSTRUCTION_SETS, default=INSTRUCTION_SETS[-1])
        path, ops = build.CPU.load(), torch.ops.lit_shift_kernels
        ops.select_level(min(INSTRUCTION_SETS.index(cap), ops.best_level()))
        return path


class CudaLoader(Loader):
    """Before a build's first use on a kind of GPU, it is compared with the reference there."""

    # What disagrees on a device. The package sets this, since the references lie a layer above.
    faults: Callable[[torch.device], list[str]]

    def __init__(self) -> None:
        self.load = _Once(self._load, "CUDA kernels are unavailable")
        self.check = _Once(self._check, "CUDA kernels failed their check")
        self.local = threading.local()

    def _load(self) -> Path:
        return build.cuda_library().load()

    def device(self) -> tuple[torch.device, str]:
        index = torch.cuda.current_device()
        return torch.device("cuda", index), torch.cuda.get_device_name(index)

    def make_ready(self) -> None:
        self.load()
        if not getattr(self.local, "checking", False):
            self.check()

    def _check(self) -> None:
        device, name = self.device()
        passed = self.load().with_suffix(
            f".{hashlib.sha256(name.encode()).hexdigest()[:8]}.checked"
        )
        if passed.exists():
            return
        # A new thread is free of the caller's autocast, grad mode, stream and tracing.
        with ThreadPoolExecutor(
            1, initializer=setattr, initargs=(self.local, "checking", True)
        ) as pool:
            faults = pool.submit(self.faults, device).result()
        if faults:
            raise RuntimeError(f"on {name} they disagree with the reference in {', '.join(faults)}")
        with contextlib.suppress(OSError):  # a read-only cache is checked by each process
            passed.touch()
