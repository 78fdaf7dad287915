"""The folded CUDA kernels against the layers, on a GPU or on the emulator."""

import copy
import ctypes
import gc
import os
from functools import partial

import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lit_shift import native, optimize_for_inference, swap_head
from lit_shift.compiler import cuda
from lit_shift.compiler.program import CONV
from lit_shift.compiler.self_check import network_faults
from lit_shift.functional.self_check import using_tf32
from lit_shift.models.addressnet import SlidingBlock
from lit_shift.models.blocks import AddressBlock, Chain
from lit_shift.models.layers import FeatureMapShift, ShiftConv2d
from lit_shift.models.mobilenet import address_block
from lit_shift.models.shiftresnet import ShiftBlock
from lit_shift.native import build
from tests.compiler.strategies import networks
from tests.support import DEVICE, KERNELS, OpLog, assert_near, needs_sm_80, scramble_norms

pytestmark = pytest.mark.gpu_kernels

# The type, whether TF32 is allowed, and the tolerance.
MODES = {
    "float32": (torch.float32, False, 5e-6),
    "tf32": (torch.float32, True, 3e-3),
    "float16": (torch.float16, False, 3e-3),
    "bfloat16": (torch.bfloat16, False, 0.025),
}
HEADLESS = {"num_classes": 0, "global_pool": ""}
SMALL = {"stem_width": 8, "stages": [[16, 2, 2, 2, 2]]}
each_mode = pytest.mark.parametrize(
    "mode",
    ["float32", "float16", *(pytest.param(m, marks=needs_sm_80) for m in ("tf32", "bfloat16"))],
)


@pytest.fixture(autouse=True)
def _exact_float32():
    with using_tf32(False):
        yield


def create(**options):
    return scramble_norms(timm.create_model("enhanced_addressnet_20", **SMALL | options)).eval()


def exact(model, x):
    with torch.no_grad():
        return copy.deepcopy(model).double().eval()(x.double())


def check(model, x, mode="float32"):
    dtype, tf32, tolerance = MODES[mode]
    with using_tf32(tf32):
        assert_near(optimize_for_inference(model, dtype=dtype)(x), exact(model, x), tolerance)


@each_mode
@settings(max_examples=60 if KERNELS == "cuda" else 25)
@given(networks(), st.integers(1, 3), *[st.sampled_from([1, 2, 3, 4, 5, 7, 9])] * 2)
def test_it_matches_the_layers(mode, model, batch, height, width):
    check(scramble_norms(model), torch.randn(batch, model.in_chans, height, width), mode)


@each_mode
@pytest.mark.parametrize("size", [(1, 3), (3, 7), (12, 11)])
def test_deep_and_wide_layers_on_few_and_many_pixels(mode, size):
    options = {"groups": 1, "in_chans": 4, "stem_width": 44, "stages": [[44, 1, 1, 13]]}
    check(create(**options, **HEADLESS), torch.randn(1, 4, *size), mode)


@pytest.mark.parametrize("mode", ["float32", "float16"])
@pytest.mark.parametrize("size", [(1, 1), (1, 4), (5, 4)])
def test_each_kind_of_block_after_one_that_lets_channels_go(mode, size):
    """Their maps start at odd columns, and some of the next blocks read them with moves."""
    options = {"groups": 1, "directions": ("up-left", "down-right")}
    sliding = partial(SlidingBlock, 12, 12, 2, 1, **options)
    copying = AddressBlock(12, 12, 2, 1, **options)
    copying.shift = FeatureMapShift(24, ("left", "down"))
    copying.conv2 = ShiftConv2d(24, 12, groups=2, bias=False)
    model = create(stem_width=12, **HEADLESS)
    model.stages = Chain(
        *(sliding(), AddressBlock(12, 12, 2, 1, **options), sliding(), copying),
        *(address_block(12, 12, 0, 1, 0), sliding(), address_block(12, 12, 0, 2, 0), sliding()),
        *(ShiftBlock(12, 12, 1, 1, 0), sliding(), ShiftBlock(12, 10, 1, 2, 0)),
    )
    check(scramble_norms(model), torch.randn(2, 3, *size), mode)


@pytest.mark.parametrize("batch", [0, 3, cuda.MAX_NATIVE_BATCH + 1])
@pytest.mark.parametrize(
    "head", [{"num_classes": 13}, {"num_classes": 0}, {"global_pool": "catavgmax"}]
)
def test_heads(head, batch):
    check(create(**head), torch.randn(batch, 3, 4, 3))


def test_a_wide_classifier_without_a_bias_on_many_pixels():
    model = create(stem_width=801, groups=1, stages=[[804, 1, 1, 4]], in_chans=1)
    model.stages, model.head.fc = Chain(), nn.Linear(801, 9, bias=False)
    check(model, torch.randn(1, 1, 5, 14), "float16")


@pytest.mark.parametrize("exact_eval", [True, False])
def test_a_hashed_head(exact_eval):
    model = swap_head(create(num_classes=100), num_active=8, exact_eval=exact_eval)
    x = torch.randn(2, 3, 4, 4)
    assert_near(optimize_for_inference(model)(x), model(x).detach())


def test_float32_follows_torchs_tf32_setting_from_call_to_call():
    model, x = create(**HEADLESS), torch.randn(1, 3, 5, 5)
    fast, expected, errors = optimize_for_inference(model), exact(model, x), []
    for tf32 in (False, True) * 2:
        with using_tf32(tf32):
            errors.append(((fast(x) - expected).norm() / expected.norm()).item())
    has_tf32 = KERNELS != "cuda" or torch.cuda.get_device_capability() >= (8, 0)
    assert errors[:2] == errors[2:] and errors[0] < 1e-6 and (errors[1] > 1e-5) == has_tf32


def test_weights_that_float16_cannot_hold_keep_float32():
    model = create()
    assert optimize_for_inference(model, dtype=torch.float16).dtype == torch.float16
    model.stages[0][0].bn1.running_var[0] = 0
    model.stages[0][0].bn1.weight.data[0] = 1e5
    assert optimize_for_inference(model, dtype=torch.float16).dtype == torch.float32


@each_mode
def test_a_bad_sample_spoils_no_other_and_no_later_call(mode):
    dtype, tf32, _ = MODES[mode]
    fast, x = optimize_for_inference(create(), dtype=dtype), torch.randn(3, 3, 3, 3)
    bad = x.clone()
    bad[1, 0, 1, 1] = torch.nan
    with using_tf32(tf32):
        clean, spoiled, later = fast(x), fast(bad), fast(x)
    assert spoiled[1].isnan().all() and torch.equal(spoiled[::2], clean[::2])
    assert torch.equal(later, clean)


def test_a_large_batch_runs_in_pieces_and_keeps_no_workspace(monkeypatch):
    model, x = create(), torch.randn(5, 3, 4, 4)
    fast = optimize_for_inference(model)
    for limit in ("MAX_CACHED_WORKSPACE", "MAX_WORKSPACE"):
        monkeypatch.setattr(cuda, limit, 2 * fast._workspace_size(x[:1]))
    with OpLog() as log:
        assert_near(fast(x), exact(model, x))
    assert log.names.count("lit_shift_kernels::cuda_network") == 3 and not fast.replays


def test_a_repeated_call_is_one_op_on_two_launches_a_block():
    fast, x = optimize_for_inference(create()), torch.randn(1, 3, 4, 4)
    with torch.inference_mode():
        first = fast(x)
    assert torch.equal(fast(x), first)
    with OpLog() as log:
        assert torch.equal(fast(x), first)
    ops = [name.split("::")[1] for name in log.names if "detach" not in name]
    assert ops == ["new_empty", "cuda_network", "equal"]
    assert fast.program.steps[1:, 0].tolist() == [CONV] * 4


def test_evicting_a_graph_releases_it_and_leaves_the_others_whole(monkeypatch):
    monkeypatch.setattr(cuda, "MAX_GRAPHS", 2)
    model, inputs = create(), [torch.randn(1, 3, 2, width) for width in (1, 2, 3)]
    fast, expected = optimize_for_inference(model), [exact(model, x) for x in inputs]
    graphs = set()
    for n in (0, 0, 1, 1, 0, 2, 2, 0):
        assert_near(fast(inputs[n]), expected[n])
        graphs |= {own.graph for own in fast.replays.values() if own.graph}
    assert len(graphs) == 3
    (evicted,) = graphs - {own.graph for own in fast.replays.values()}
    with pytest.raises(RuntimeError, match="there is no graph"):
        native.kernels(inputs[0]).cuda_network_release(inputs[0], evicted)
    del fast
    gc.collect()
    with pytest.raises(RuntimeError, match="there is no graph"):
        native.kernels(inputs[0]).cuda_network_release(inputs[0], max(graphs))


def test_mismatched_operands_are_refused():
    fast, x = optimize_for_inference(create(num_classes=0)), torch.randn(1, 3, 4, 4)
    fast(x), fast(x)
    (own,) = fast.replays.values()
    right = {"x": x, **fast.program._asdict(), "tf32": False, "workspace": own.workspace}
    right |= {"graph": own.graph, "weight": None, "bias": None, "out": torch.empty(1, 16)}
    wrong = [
        ({"workspace": own.workspace.clone()}, "captured for another"),
        ({"workspace": own.workspace[:-4], "graph": 0}, "workspace must have shape"),
        ({"constants": fast.program.constants[:-4]}, "wrong offset"),
        ({"maps": fast.program.maps.int()}, "maps must be a contiguous int64 table"),
        ({"steps": fast.program.steps[1:]}, "wrong kind of step"),
        ({"out": torch.empty(1, 15)}, "out must have shape"),
    ]
    for name in ("maps", "steps"):
        for column in range(right[name].size(1)):
            for value in (-2, 1 << 40):
                damaged = right[name].clone()
                damaged[-1, column] = value
                wrong.append(({name: damaged}, "program has a wrong"))
    for change, message in wrong:
        with pytest.raises((RuntimeError, ValueError), match=message):
            fast.op(**right | change)


def test_the_self_check_passes_and_sees_a_wrong_weight(monkeypatch):
    assert network_faults(torch.device(DEVICE)) == []
    right = cuda.CudaPlanner.gather

    def off_by_one(planner, x, reads):
        chunks, places = right(planner, x, reads)
        return chunks, [*places[1:], places[0]]

    monkeypatch.setattr(cuda.CudaPlanner, "gather", off_by_one)
    assert len(network_faults(torch.device(DEVICE))) == 3


if KERNELS == "emulated":

    @each_mode
    def test_compute_capability_7_5(mode):
        pretend = ctypes.CDLL(os.environ["LIT_SHIFT_TEST_LIBRARY"]).emulator_set_architecture
        model = create(groups=1, stem_width=44, stages=[[44, 1, 1, 13]])
        pretend(75)
        try:
            if mode == "bfloat16":  # on such a GPU, optimize_for_inference chooses float32
                with pytest.raises(ValueError, match=r"built for compute capability 8\.0"):
                    check(model, torch.randn(1, 3, 2, 3), mode)
            else:
                check(model, torch.randn(1, 3, 2, 3), mode)
        finally:
            pretend(90)

    def test_each_planted_missing_barrier_is_caught():
        drop = ctypes.CDLL(os.environ["LIT_SHIFT_TEST_LIBRARY"]).emulator_drop_barrier
        barriers = [
            (file.name, number)
            for file in (build.CPU.root / "cuda/network").iterdir()
            for number, line in enumerate(file.read_text().splitlines(), 1)
            if "__syncthreads()" in line
        ]
        model = create(groups=1, in_chans=4, stem_width=44, stages=[[44, 1, 1, 13]])
        x = torch.randn(1, 4, 3, 4)
        assert len(barriers) == 6
        check(model, x)
        try:
            for file, line in barriers:
                drop(file.encode(), line)
                with pytest.raises(AssertionError, match="not close"):
                    check(model, x)
        finally:
            drop(b"", 0)
