"""The CUDA kernels' own sources and launch geometry, on the CPU under AddressSanitizer."""

from tests.cuda import emulation

SUITES = ["tests/functional", "tests/models/test_layers.py", "tests/cuda/on_emulator.py"]
SUITES += ["tests/compiler/test_cuda_kernels.py", "tests/wta/test_cuda_search.py"]


def test_the_op_tests_pass_on_the_emulator(tmp_path):
    result = emulation.run_tests(emulation.build_library(tmp_path), *SUITES)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
    assert " passed" in result.stdout and "skipped" not in result.stdout
