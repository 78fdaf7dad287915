"""Compiles a folder of sources through torch.utils.cpp_extension, once per cache key."""

import hashlib
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from filelock import FileLock

from lit_shift._bundled import bundled
from lit_shift.native import checksum, toolkit

# The target version restricts the sources to the stable ABI of torch 2.10.
FLAGS = (
    "-std=c++20",
    "-O3",
    "-ffp-contract=fast",
    "-fvisibility=hidden",
    "-DTORCH_TARGET_VERSION=0x020A" + "0" * 12,
)

HEADERS, SOURCES = (".h", ".cuh"), (".cpp", ".cu")


def cache_root() -> Path:
    if chosen := os.environ.get("LIT_SHIFT_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lit_shift"


@dataclass(frozen=True)
class Library:
    """The shared library made of `root/name` and the headers directly in `root`.

    With `unity`, each folder's sources are compiled as one, which parses their headers once. Those
    in micro/ stay apart, because each turns on its own instruction set.
    """

    name: str
    root: Path
    flags: tuple[str, ...] = FLAGS
    cuda_flags: tuple[str, ...] = ()
    unity: bool = False

    def files(self) -> list[Path]:
        found = [*self.root.glob("*.h"), *(self.root / self.name).rglob("*")]
        return sorted(
            f for f in found if f.suffix in HEADERS + SOURCES and not f.name.startswith(".")
        )

    def path(self) -> Path:
        """Where the library is cached. The compiler is no part of the key: loading needs none."""
        system = (sys.platform, platform.machine(), platform.libc_ver())
        build = (torch.__version__, torch.version.git_version, torch.version.cuda)
        flags = (self.flags, self.cuda_flags)
        sources = [(f.relative_to(self.root).as_posix(), f.read_bytes()) for f in self.files()]
        key = hashlib.sha256(repr((system, build, flags, sources)).encode()).hexdigest()[:20]
        return cache_root() / f"{self.name}-{key}.so"

    def load(self) -> Path:
        """Loads the library, after building it unless the cache has a sound one."""
        path = self.path()
        if not checksum.matches(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            # The operating system releases this lock when its holder dies.
            with _naming_damage(path), FileLock(path.with_suffix(".lock")):
                if not checksum.matches(path):
                    self._build_and_load(path)
                    return path
        try:
            torch.ops.load_library(str(path))
        except OSError as error:
            cause = error.__cause__ or error
            raise OSError(f"{cause}. Delete {path} to have it built again.") from error
        return path

    def _units(self, work: Path) -> list[Path]:
        """The files to compile, with the micro-kernels, which take longest, first."""
        sources = [file for file in self.files() if file.suffix in SOURCES]
        units = [file for file in sources if not self.unity or file.parent.name == "micro"]
        joined = [file for file in sources if file not in units]
        for number, kind in enumerate(sorted({(file.parent, file.suffix) for file in joined})):
            units.append(work / f"unit_{number}{kind[1]}")
            own = (file for file in joined if (file.parent, file.suffix) == kind)
            units[-1].write_bytes(b"".join(b'#include "%s"\n' % bytes(file) for file in own))
        return units

    def _build_and_load(self, path: Path) -> None:
        from torch.utils import cpp_extension

        compiler = cpp_extension.get_cxx_compiler()
        if not shutil.which(compiler.split()[0]):
            raise OSError(f"no C++ compiler: {compiler!r} is not on PATH. Install g++ or set CXX.")
        if self.cuda_flags:
            # torch keeps its guess in this global, and reads it while it writes the build file.
            cpp_extension.CUDA_HOME = toolkit.home(cpp_extension.CUDA_HOME)
        print(f"lit_shift: compiling the {self.name} kernels into {path.parent}", file=sys.stderr)
        # A killed build's compilers may still be writing, so each attempt has its own folder.
        prefix = f"{path.stem}.build-"
        for abandoned in path.parent.glob(prefix + "*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as work, _ninja_on_path():
            built = cpp_extension.load(
                f"lit_shift_{self.name}",
                [str(unit) for unit in self._units(Path(work))],
                extra_cflags=list(self.flags),
                extra_cuda_cflags=list(self.cuda_flags),
                build_directory=work,
                is_python_module=False,
            )
            checksum.append(Path(built))
            # What an earlier build passed on a GPU says nothing of this one.
            for record in path.parent.glob(f"{path.stem}.*.checked"):
                record.unlink(missing_ok=True)
            os.replace(built, path)


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    """Says why a cache that looks warm needed a compiler, or the right to write."""
    try:
        yield
    except OSError as error:
        if not path.exists():
            raise
        raise OSError(f"{path} is damaged, and cannot be built again: {error}") from error


@contextmanager
def _ninja_on_path() -> Iterator[None]:
    """torch looks for ninja on PATH, which lacks it in an environment that was not activated."""
    import ninja

    before = os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = os.pathsep.join(filter(None, [before, ninja.BIN_DIR]))
    try:
        yield
    finally:
        os.environ["PATH"] = before


CPU = Library("cpu", bundled("ops"), unity=True)


def cpu_library(isa: int) -> Library:
    """`CPU` with only this instruction set, which builds in half the time."""
    return replace(CPU, flags=(*CPU.flags, f"-DLIT_SHIFT_ONLY_ISA={isa}"))


def cuda_library() -> Library:
    """A function, because its flags depend on the GPUs that the process sees.

    Its three folders, each compiled as one, take a third less work, but keep only few cores busy.
    """
    few_cores = (os.cpu_count() or 1) <= 2
    return Library("cuda", bundled("ops"), cuda_flags=toolkit.flags(), unity=few_cores)
