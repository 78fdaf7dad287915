"""Tests that test_emulation.py runs inside the emulator's process."""

import ctypes
import json
import multiprocessing
import os
import shutil
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F

import lit_shift
from lit_shift.functional import blocks, self_check
from lit_shift.native import backend, build, first_use, loaders, schemas
from tests.cuda import emulation
from tests.functional import test_gpu_shapes, test_shift
from tests.functional.test_blocks import chain, pair
from tests.samples import TINY
from tests.support import SELDOM_COLLECTS, OpLog, assert_matches_reference, using_backend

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


def test_a_planted_wrong_offset_is_caught(tmp_path, monkeypatch, capfd):
    """The last channel's spill should wrap to the sample's start. Here it runs on past its end."""
    ops = shutil.copytree(build.CPU.root, tmp_path / "ops")
    header = ops / "cuda/shift/shifted.cuh"
    right, source = "min(offset, offset - length)", header.read_text()
    assert right in source
    header.write_text(source.replace(right, "offset"))
    library = Path(os.environ["LIT_SHIFT_TEST_LIBRARY"])
    for built in library.parent.iterdir():
        if built.name not in ("shift.o", library.name):
            (tmp_path / built.name).symlink_to(built)
    monkeypatch.delenv("LD_PRELOAD")
    emulation.compile_all([ops / "cuda/shift/shift.cu"], tmp_path)
    planted = emulation.link(tmp_path)

    def run_the_ops_test():
        torch.ops.load_library(planted)  # whose kernels take the place of the right ones
        test_shift.test_kernel_matches_reference()

    # The sanitizer ends the process. A fork need not import torch again.
    child = multiprocessing.get_context("fork").Process(target=run_the_ops_test)
    child.start()
    child.join()
    report = capfd.readouterr().err
    assert "AddressSanitizer: heap-buffer-overflow" in report and "shift_kernel" in report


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


def test_the_first_use_check_passes_and_reaches_every_op(monkeypatch, tmp_path):
    library, reached = tmp_path / "fresh.so", tmp_path / "reached"
    library.symlink_to(os.environ["LIT_SHIFT_TEST_LIBRARY"])
    recording = f"""
from lit_shift.native.first_use import CHECKS
from tests.support import SELDOM_COLLECTS
from tests.support import recording_kernels
CHECKS[0] = recording_kernels({str(reached)!r})(CHECKS[0])
"""
    loader, x = loaders.CudaLoader(), torch.randn(1, 4, 2, 2)
    loader.load, loader.device = lambda: library, lambda _: (x.device, "the emulator")
    monkeypatch.setitem(backend.LOADERS, "cpu", loader)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(first_use, "IMPORT", SELDOM_COLLECTS + first_use.IMPORT + recording)
    with OpLog() as log, torch.no_grad():
        for _ in range(2):
            assert torch.equal(lit_shift.channel_shift(x, 2), x.roll(-1, 1))
    assert log.ours == ["shift", "shift"]
    declared = {schema.split("(")[0] for schema in schemas.SCHEMAS + schemas.CUDA_SCHEMAS}
    assert set(reached.read_text().split()) == declared


def test_planted_faults_reach_the_first_use_checks_verdict(monkeypatch, capsys):
    """One is in TF32 alone, and loses the blocks' input gradient. One spoils the search's codes.

    tests/native/test_first_use.py has what follows from a verdict.
    """
    right_grad, right_codes = blocks._run_grad_kernel, self_check.encode

    def wrong_grad(*arguments):
        dx, *others = right_grad(*arguments)
        return dx * (not backend.allows_tf32()), *others

    def wrong_codes(*arguments):
        codes, *others = right_codes(*arguments)
        return codes.roll(1, 1), *others

    monkeypatch.setattr(blocks, "_run_grad_kernel", wrong_grad)
    monkeypatch.setattr(self_check, "encode", wrong_codes)
    monkeypatch.setattr(first_use, "CHECKS", [self_check.faults])
    kept = {name: self_check.PRECISIONS[name] for name in ("tf32", "float16")}
    monkeypatch.setattr(self_check, "PRECISIONS", kept)
    exec(first_use.COMPARE, {"library": os.environ["LIT_SHIFT_TEST_LIBRARY"], "device": "cpu"})
    faults = json.loads(capsys.readouterr().out.strip().removeprefix(first_use.VERDICT))
    assert {fault.rpartition(",")[0] for fault in faults} == {
        *(
            f"blocks{s} (tf32, {kind}"
            for s in ("", " with running statistics")
            for kind in self_check.SHAPES
        ),
        *(f"bounded_topk of {kind} rows (float16" for kind in self_check.SHAPES),
    }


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
