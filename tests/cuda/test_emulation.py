"""The CUDA kernels' own sources and launch geometry, on the CPU under AddressSanitizer."""

import shutil

import pytest

from lit_shift.native import build
from tests.cuda import emulation
from tests.support import ROOT, python

SUITES = ["tests/functional", "tests/models/test_layers.py", "tests/cuda/on_emulator.py"]
SUITES += ["tests/inference/test_cuda_kernels.py"]
PYTEST = emulation.SELDOM_COLLECTS + "import pytest; raise SystemExit(pytest.main())"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return emulation.build_library(tmp_path_factory.mktemp("emulated"))


def run_tests(library, *selection):
    options = ["-q", "--tb=short", "--capture=sys", "-p", "no:cacheprovider"]
    env = emulation.environment(library)
    return python("-c", PYTEST, *options, *selection, env=env, cwd=ROOT, timeout=900)


def test_the_op_tests_pass_on_the_emulator(library):
    result = run_tests(library, *SUITES)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
    assert " passed" in result.stdout and "skipped" not in result.stdout


def test_a_planted_wrong_offset_is_caught(library, tmp_path):
    """The last channel's spill should wrap to the sample's start. Here it runs on past its end."""
    ops = shutil.copytree(build.CPU.root, tmp_path / "ops")
    header = ops / "cuda/shift/shifted.cuh"
    right, source = "min(offset, offset - length)", header.read_text()
    assert right in source
    header.write_text(source.replace(right, "offset"))
    for built in library.parent.glob("*.o"):
        shutil.copy(built, tmp_path)
    emulation.compile_all([ops / "cuda/shift/shift.cu"], tmp_path)
    result = run_tests(emulation.link(tmp_path), "tests/functional/test_shift.py", "-x")
    assert "AddressSanitizer: heap-buffer-overflow" in result.stderr
    assert "shift_kernel" in result.stderr
