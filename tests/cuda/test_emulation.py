"""The CUDA kernels' own sources and launch geometry, on the CPU under AddressSanitizer."""

import shutil

import pytest

from lit_shift.native import build
from tests.cuda import emulation

SUITES = ["tests/functional", "tests/models/test_layers.py", "tests/cuda/on_emulator.py"]
SUITES += ["tests/compiler/test_cuda_kernels.py"]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return emulation.build_library(tmp_path_factory.mktemp("emulated"))


def test_the_op_tests_pass_on_the_emulator(library):
    result = emulation.run_tests(library, *SUITES)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
    assert " passed" in result.stdout and "skipped" not in result.stdout


def test_a_planted_wrong_offset_is_caught(library, tmp_path):
    """The last channel's spill should wrap to the sample's start. Here it runs on past its end."""
    ops = shutil.copytree(build.CPU.root, tmp_path / "ops")
    header = ops / "cuda/shift/shifted.cuh"
    right, source = "min(offset, offset - length)", header.read_text()
    assert right in source
    header.write_text(source.replace(right, "offset"))
    for built in library.parent.iterdir():
        if built.name not in ("shift.o", library.name):
            (tmp_path / built.name).symlink_to(built)
    emulation.compile_all([ops / "cuda/shift/shift.cu"], tmp_path)
    result = emulation.run_tests(emulation.link(tmp_path), "tests/functional/test_shift.py", "-x")
    assert "AddressSanitizer: heap-buffer-overflow" in result.stderr
    assert "shift_kernel" in result.stderr
