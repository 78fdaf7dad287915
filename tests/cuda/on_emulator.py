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
from lit_shift.native import backend, build, first_use, loaders, schemas
from tests.cuda.emulation import SELDOM_COLLECTS
from tests.functional import test_gpu_shapes
from tests.functional.test_blocks import chain, pair
from tests.samples import TINY
from tests.support import OpLog, assert_matches_reference, using_backend

BARRIERS = [
    (file, number)
    for file in ("gemm.cu", "weight_grad.cu", "batch_norm.cu", "batch_norm_grad.cu")
    for number, line in enumerate(
        (build.CPU.root / "cuda/shift" / file).read_text().splitlines(), 1
    )
    if "__syncthreads()" in line
]


def check_a_deep_block():
    torch.manual_seed(0)
    operands = chain(8, 1, [0, 1, -1, 0], [(20, 0, 1)])
    assert_matches_reference(*pair(operands), [torch.randn(3, 8, 9, 9), *operands.parameters()])


def test_each_planted_missing_barrier_is_caught():
    drop = ctypes.CDLL(os.environ["LIT_SHIFT_TEST_LIBRARY"]).emulator_drop_barrier
    assert len(BARRIERS) == 7
    check_a_deep_block()
    try:
        for file, line in BARRIERS:
            drop(f"/{file}".encode(), line)
            with pytest.raises(AssertionError, match="not close"):
                check_a_deep_block()
    finally:
        drop(b"", 0)


def test_the_paths_of_sm_75_agree_with_the_reference():
    """It has no cp.async, no tensor cores for bfloat16 or TF32, and 64 KB of shared memory."""
    become = ctypes.CDLL(os.environ["LIT_SHIFT_TEST_LIBRARY"]).emulator_set_architecture
    become(75)
    try:
        assert not self_check.faults(torch.device("cpu"))
        test_gpu_shapes.test_blocks_past_a_tile_a_ring_and_a_batch_of_jobs(
            96, [(48, 0, 1)], (2, 6, 6)
        )
    finally:
        become(90)


def test_the_grids_of_an_h100_agree_with_the_reference():
    """A channel's sums then have more parts than a warp has lanes."""
    resize = ctypes.CDLL(os.environ["LIT_SHIFT_TEST_LIBRARY"]).emulator_set_multiprocessors
    before = resize(132)
    try:
        test_gpu_shapes.test_blocks_past_a_tile_a_ring_and_a_batch_of_jobs(
            2, [(1, 0, 1)], (2, 36, 36)
        )
    finally:
        resize(before)


@pytest.fixture
def first_use_with(monkeypatch, tmp_path):
    """Runs an op twice on a new build, with this code in the child. Gives warnings and ops."""
    library = tmp_path / "fresh.so"
    library.symlink_to(os.environ["LIT_SHIFT_TEST_LIBRARY"])

    def use(planted):
        loader, x = loaders.CudaLoader(), torch.randn(1, 4, 2, 2)
        loader.load, loader.device = lambda: library, lambda _: (x.device, "the emulator")
        monkeypatch.setitem(backend.LOADERS, "cpu", loader)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        with (
            mock.patch.object(first_use, "IMPORT", SELDOM_COLLECTS + first_use.IMPORT + planted),
            using_backend("auto"),
            warnings.catch_warnings(record=True) as caught,
            OpLog() as log,
            torch.no_grad(),
        ):
            warnings.simplefilter("always")
            for _ in range(2):
                assert torch.equal(lit_shift.channel_shift(x, 2), x.roll(-1, 1))
        return [str(w.message) for w in caught if w.category is RuntimeWarning], log.ours

    return use


def test_the_first_use_check_passes_and_reaches_every_op(first_use_with, tmp_path):
    reached = tmp_path / "reached"
    recording = f"""
from lit_shift.native.first_use import CHECKS
from tests.support import recording_kernels
CHECKS[0] = recording_kernels({str(reached)!r})(CHECKS[0])
"""
    assert first_use_with(recording) == ([], ["shift", "shift"])
    declared = {schema.split("(")[0] for schema in schemas.SCHEMAS + schemas.CUDA_SCHEMAS}
    assert set(reached.read_text().split()) == declared


def test_a_wrong_gradient_fails_the_first_use_check(first_use_with):
    """The planted fault is in TF32 alone, and loses the blocks' input gradient."""
    (warning,), ops = first_use_with("""
from lit_shift import native
from lit_shift.functional import blocks, self_check
right = blocks.blocks_grad_op
def wrong(*arguments):
    dx, *others = right(*arguments)
    return dx * (not native.allows_tf32()), *others
blocks.blocks_grad_op, native.first_use.CHECKS = wrong, [self_check.faults]
self_check.PRECISIONS = {"tf32": self_check.PRECISIONS["tf32"]}
""")
    assert re.search(r"on the emulator they disagree .* in blocks \(tf32, ragged", warning)
    assert "blocks (tf32, aligned" in warning and "stem" not in warning and not ops


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_whole_step_under_autocast_is_as_precise_as_plain_pytorch(dtype):
    x, y, results = torch.randn(4, 3, 8, 7), torch.arange(4), []
    for name, cast in (("reference", False), ("reference", True), ("native", True)):
        torch.manual_seed(0)
        model = timm.create_model("addressnet_20", num_classes=40, **TINY)
        optimizer = lit_shift.HashedSGD(lit_shift.swap_head(model, num_active=40), 1, 0.9)
        with using_backend(name), OpLog() as log:
            with torch.autocast("cpu", dtype, cast):
                features = model.forward_features(x)
                loss = F.cross_entropy(model.forward_head(features), y)
            loss.backward()
            optimizer.step()
        results.append(torch.cat([t.flatten().float() for t in model.state_dict().values()]))
    exact, plain, ours = results
    assert features.dtype == dtype
    assert "blocks_grad" in log.ours and "lit_shift_kernels::sparse_sgd" in log.names
    assert (ours - exact).norm() < 2 * (plain - exact).norm()
