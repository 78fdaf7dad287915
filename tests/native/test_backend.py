import warnings

import pytest
import torch

import lit_shift
from lit_shift.native import KernelError, backend, loaders
from tests.support import OpLog, python, using_backend


@pytest.fixture
def _no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_SHIFT_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "absent-compiler")
    monkeypatch.setitem(backend.LOADERS, "cpu", loaders.CpuLoader())


@pytest.mark.usefixtures("_no_compiler")
def test_without_a_compiler_it_warns_once_and_uses_the_reference():
    x = torch.randn(1, 4, 2, 2)
    with using_backend(""), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert torch.equal(lit_shift.channel_shift(x, 2), x.roll(-1, 1))
    ours = [str(w.message) for w in caught if w.category is RuntimeWarning]
    assert len(ours) == 1
    assert "'absent-compiler' is not on PATH" in ours[0]


@pytest.mark.usefixtures("_no_compiler")
def test_native_turns_that_into_an_error():
    with pytest.raises(KernelError, match="absent-compiler"):
        lit_shift.channel_shift(torch.randn(1, 4, 2, 2), 2)


def test_reference_runs_no_kernel():
    with using_backend("reference"), OpLog() as log:
        lit_shift.channel_shift(torch.randn(1, 4, 2, 2), 2)
    assert log.names
    assert not log.ours


def test_a_device_without_kernels_is_an_error_only_under_native():
    with pytest.raises(KernelError, match="no mps kernels"):
        backend.available("mps")
    with using_backend("auto"):
        assert not backend.available("mps")


def test_a_misspelt_setting_is_refused():
    with using_backend("fast"), pytest.raises(ValueError, match="auto, native, reference"):
        backend.available("cpu")


def test_import_compiles_nothing_and_loads_no_lightning(tmp_path):
    code = """
import sys, timm, lit_shift
timm.create_model("addressnet_20")
assert not {"lightning", "ffcv", "torch.utils.cpp_extension"} & set(sys.modules)
assert lit_shift.training.Classifier and lit_shift.data.CIFAR100DataModule
"""
    result = python("-c", code, env={"LIT_SHIFT_CACHE": tmp_path})
    assert result.returncode == 0, result.stderr
    assert not list(tmp_path.iterdir())
