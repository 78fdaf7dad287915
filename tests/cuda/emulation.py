"""Builds ops/cuda/ for the CPU, under AddressSanitizer, and puts it in the place of the kernels.

python -m tests.cuda.emulation tests/functional/test_shift.py

builds it, and runs pytest on it with these arguments.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from lit_shift.native import backend, build
from tests.support import ROOT, python

EMULATOR = Path(__file__).parent / "emulator"
TORCH = Path(torch.__file__).parent
CXX = os.environ.get("CXX", "g++")
# The fibres' stacks are unknown to the sanitizer. GPUs fault on misaligned access, too.
SANITIZED = ["-fsanitize=address,alignment", "-fno-sanitize-recover", "--param=asan-stack=0"]
# These run no kernel's code. The fibres' jumps do not survive a higher level.
OWN_FLAGS = {
    "cuda_bindings.cpp": ["-O0"],
    "layout.cpp": ["-O0"],
    "graphs.cpp": ["-O0"],
    "emulator.cpp": ["-O1", "-fno-semantic-interposition"],
    "tensor_cores.cpp": ["-O3"],
}


def compile_all(sources, folder):
    common = [CXX, *(f for f in build.FLAGS if f.startswith(("-std", "-D")))]
    common += ["-fPIC", "-Wno-attributes", "-Wno-unknown-pragmas"]
    common += ["-I", EMULATOR, "-isystem", TORCH / "include"]
    checked, header = ["-O1", "-g1", *SANITIZED], folder / "precompiled.h"
    if not header.exists():
        shutil.copy(EMULATOR / header.name, header)
        subprocess.run([*common, *checked, "-x", "c++-header", header], check=True)

    def compile_one(source):
        flags = OWN_FLAGS.get(source.name, [*checked, "-include", header])
        command = [*common, *flags, "-x", "c++", "-c", source, "-o", folder / f"{source.stem}.o"]
        subprocess.run(command, check=True)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_one, sources))


def link(folder):
    libraries = [f"-L{TORCH / 'lib'}", "-ltorch_cpu", "-lc10", *SANITIZED]
    command = [CXX, "-shared", *folder.glob("*.o"), *libraries, "-o", folder / "emulated.so"]
    subprocess.run(command, check=True)
    return folder / "emulated.so"


def build_library(folder):
    sources = [
        f for f in build.Library("cuda", build.CPU.root).files() if f.suffix in build.SOURCES
    ]
    compile_all([*sources, *EMULATOR.glob("*.cpp")], folder)
    return link(folder)


def environment(library):
    """For a process whose tests take CPU tensors to this library."""

    def runtime(name):
        return subprocess.check_output([CXX, f"-print-file-name={name}"], text=True).strip()

    return {
        "LIT_SHIFT_TEST_DEVICE": "emulated",
        "LIT_SHIFT_TEST_LIBRARY": library,
        "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        # New memory is filled with NaN. Recording each allocation's stack would be slow, and so
        # would the page faults of a long quarantine.
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:malloc_fill_byte=255"
        ":max_malloc_fill_size=4000000:alloc_dealloc_mismatch=0:quarantine_size_mb=32",
        "OMP_NUM_THREADS": 1,
    }


def run_tests(library, *selection):
    program = "import pytest; raise SystemExit(pytest.main())"
    options = ["-q", "--tb=short", "--capture=sys", "-p", "no:cacheprovider"]
    return python(
        "-c", program, *options, *selection, env=environment(library), cwd=ROOT, timeout=900
    )


def install():
    backend.use_cuda_library("cpu", Path(os.environ["LIT_SHIFT_TEST_LIBRARY"]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        result = run_tests(build_library(Path(work)), *sys.argv[1:])
    print(result.stdout, result.stderr)
    sys.exit(result.returncode)
