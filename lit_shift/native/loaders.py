"""Loads each device's library once, and remembers how that ended."""

import contextlib
import hashlib
import os
import threading
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from lit_shift._errors import InputError, KernelError
from lit_shift.native import build, first_use, schemas  # noqa: F401  (schemas declares the ops)

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")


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

    def make_ready(self, index: int | None = None) -> None:
        self.load()

    def has_cpu_build(self) -> bool:
        """Whether it serves ops/cpu/, and `load` would compile nothing."""
        return False


class CpuLoader(Loader):
    """Builds only the instruction set that it will use, unless `builds_all` is set beforehand."""

    load: _Once

    def __init__(self) -> None:
        # With that variable, torch no longer says what the processor has.
        self.builds_all = "ATEN_CPU_CAPABILITY" in os.environ
        self.load = _Once(self._load, "kernels are unavailable")

    def has_cpu_build(self) -> bool:
        return self.load.done or self._was_built

    @cached_property
    def _was_built(self) -> bool:
        try:
            return self._choice()[0].path().exists()
        except (OSError, RuntimeError):  # a cache that we may not enter, or a user without a home
            return False

    def _choice(self) -> tuple[build.Library, int]:
        """The library, and the widest instruction set to take from it."""
        cap = INSTRUCTION_SETS.index(setting("LIT_SHIFT_ISA", INSTRUCTION_SETS, default="avx512"))
        if self.builds_all or build.CPU.path().exists():
            return build.CPU, cap
        cap = min(cap, {"AVX2": 1, "AVX512": 2}.get(torch.backends.cpu.get_cpu_capability(), 0))
        return build.cpu_library(cap), cap

    def _load(self) -> Path:
        library, cap = self._choice()
        path, ops = library.load(), torch.ops.lit_shift_kernels
        ops.select_isa(min(cap, ops.best_isa()))
        return path


class CudaLoader(Loader):
    """Before a build's first use on a kind of GPU, it is compared with the reference there."""

    def __init__(self) -> None:
        self.load = _Once(self._load, "CUDA kernels are unavailable")
        self.checks: dict[int, _Once] = {}

    def _load(self) -> Path:
        return build.cuda_library().load()

    def device(self, index: int) -> tuple[torch.device, str]:
        return torch.device("cuda", index), torch.cuda.get_device_name(index)

    def make_ready(self, index: int | None = None) -> None:
        self.load()
        index = torch.cuda.current_device() if index is None else index
        if index not in self.checks:
            check = _Once(partial(self._check, index), "CUDA kernels failed their check")
            self.checks.setdefault(index, check)
        self.checks[index]()

    def _record(self, index: int) -> Path:
        """The file that says that this build has passed on this kind of GPU."""
        kind = hashlib.sha256(self.device(index)[1].encode()).hexdigest()[:8]
        return self.load().with_suffix(f".{kind}.checked")

    def _check(self, index: int) -> None:
        # There is no lock: processes that start together check side by side, each on its own GPU.
        if not self._record(index).exists() and (faults := self.faults(index)):
            name = self.device(index)[1]
            raise RuntimeError(f"on {name} they disagree with the reference in {', '.join(faults)}")

    def faults(self, index: int) -> list[str]:
        """Runs the comparison on this GPU, and records whether it passed."""
        record, passed = self._record(index), False
        try:
            faults = first_use.faults(self.load(), self.device(index)[0])
            passed = not faults
        finally:
            with contextlib.suppress(OSError):  # a read-only cache is checked by each process
                if passed:
                    record.touch()
                else:
                    record.unlink()
        return faults


class UncheckedLoader(CudaLoader):
    """Takes a given build of ops/cuda/ as it is, for the check itself and for the emulator."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path

    def _load(self) -> Path:
        torch.ops.load_library(str(self.path))
        return self.path

    def make_ready(self, index: int | None = None) -> None:
        self.load()
