"""Tests that test_emulation.py runs inside the emulator's process."""

import ctypes
import os
import re
import warnings
from unittest import mock

import pytest
import timm
import torch
import torch.nn.functional as F

import lit_shift
from lit_shift.functional import self_check
from lit_shift.functional.shift_conv import shift_conv_op, shift_conv_reference
from lit_shift.native import KernelError, backend, build
from tests.cuda.emulation import EmulatedLoader
from tests.samples import TINY
from tests.support import OpLog, assert_matches_reference, using_backend

BARRIERS = [
    (file, number)
    for file in ("product.cuh", "correlate.cuh")
    for number, line in enumerate(
        (build.CPU.root / "cuda/shift" / file).read_text().splitlines(), 1
    )
    if "__syncthreads()" in line
]


def check_a_deep_convolution():
    settings = ([0, 1, -1, 0], 5, 1, 1)
    assert_matches_reference(
        lambda *t: shift_conv_op(*t, None, None, *settings),
        lambda *t: shift_conv_reference(*t, None, None, *settings),
        [torch.randn(2, 40, 9, 9), torch.randn(40, 40, 1, 1)],
    )


def test_each_planted_missing_barrier_is_caught():
    drop = ctypes.CDLL(os.environ["LIT_SHIFT_TEST_LIBRARY"]).emulator_drop_barrier
    assert len(BARRIERS) == 6
    check_a_deep_convolution()
    try:
        for file, line in BARRIERS:
            drop(file.encode(), line)
            with pytest.raises(AssertionError, match="not close"):
                check_a_deep_convolution()
    finally:
        drop(b"", 0)


def test_a_build_that_fails_its_first_check_warns_once_and_falls_back(monkeypatch, tmp_path):
    def first_use():
        loader = EmulatedLoader()
        loader.load = lambda: tmp_path / "fresh.so"
        monkeypatch.setitem(backend.LOADERS, "cpu", loader)
        with warnings.catch_warnings(record=True) as caught, OpLog() as log, torch.no_grad():
            warnings.simplefilter("always")
            for _ in range(2):
                assert torch.equal(lit_shift.channel_shift(x, 2), x.roll(-1, 1))
        return [str(w.message) for w in caught if w.category is RuntimeWarning], log.ours

    x, right = torch.randn(1, 4, 2, 2), self_check.shift_op
    # One small family is enough to reach the loader's verdict.
    for family in ("_selection_errors", "_sparse_errors"):
        monkeypatch.setattr(self_check, family, lambda *_: {})
    monkeypatch.setattr(self_check, "TOLERANCE", {torch.float32: 1e-4})
    with mock.patch.object(
        self_check, "shift_op", lambda x, moves, roll: right(x, moves, roll + 1)
    ):
        with using_backend("auto"):
            (warning,), ops = first_use()
        assert re.search(r"on the emulator they disagree .* in shift \(float32", warning)
        assert not ops and not list(tmp_path.iterdir())
        with pytest.raises(KernelError, match="failed their check"):
            backend.available("cpu")
    assert first_use() == ([], ["shift", "shift"])
    monkeypatch.setattr(self_check, "kernel_errors", None)  # a build that has passed is not checked
    assert first_use() == ([], ["shift", "shift"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_whole_step_under_autocast_is_as_precise_as_plain_pytorch(dtype):
    x, y, results = torch.randn(4, 3, 8, 7), torch.arange(4), []
    for name, cast in (("reference", False), ("reference", True), ("native", True)):
        torch.manual_seed(0)
        model = timm.create_model("addressnet_20", num_classes=40, **TINY)
        optimizer = lit_shift.HashedSGD(lit_shift.swap_head(model, num_active=40), 1, 0.9)
        with using_backend(name), OpLog() as log:
            with torch.autocast("cpu", dtype, cast), lit_shift.targets(model, y):
                features = model.forward_features(x)
                loss = F.cross_entropy(model.forward_head(features), y)
            loss.backward()
            optimizer.step()
        results.append(torch.cat([t.flatten().float() for t in model.state_dict().values()]))
    exact, plain, ours = results
    assert features.dtype == dtype
    assert "blocks_grad" in log.ours and "lit_shift_kernels::sparse_sgd" in log.names
    assert (ours - exact).norm() < 2 * (plain - exact).norm()
