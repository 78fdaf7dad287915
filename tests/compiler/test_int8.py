"""int8: the kernels against the quantised reference, bit for bit, and that against the layers."""

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset

from lit_shift import optimize_for_inference
from lit_shift.compiler.alignment import align
from lit_shift.compiler.folded_reference import FoldedReference
from lit_shift.compiler.folding import fold
from lit_shift.compiler.program import COPY
from lit_shift.compiler.quantization import Int8Reference, quantize
from lit_shift.models.mobilenet import address_block
from lit_shift.native import backend
from tests.compiler.strategies import networks
from tests.compiler.test_optimize import OPTIMIZABLE, create
from tests.samples import TINY
from tests.support import (
    assert_near,
    examples,
    scramble_norms,
    sides,
    thread_counts,
    using_backend,
    using_threads,
)

pytestmark = pytest.mark.cpu_kernels
HEADLESS = {"num_classes": 0, "global_pool": ""}


def in_int8(model, calibration):
    return optimize_for_inference(model, dtype=torch.int8, calibration=calibration)


def assert_exact(model, calibration, x):
    """One program serves every instruction set."""
    fast, expected = (
        in_int8(model, calibration),
        Int8Reference(quantize(fold(model), calibration))(x),
    )
    for name in backend.supported_instruction_sets():
        with backend.using_instruction_set(name):
            assert torch.equal(fast(x), expected), name
    return expected


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@examples(80)
@given(networks(), st.integers(1, 3), sides, sides, thread_counts)
def test_the_kernels_give_the_references_bytes(model, batch, height, width, threads):
    model, x = scramble_norms(model).eval(), torch.randn(batch, model.in_chans, height, width)
    calibration, expected = [x, torch.randn(1, model.in_chans, 2, 2)], model(x).detach()
    assert_near(FoldedReference().last_map(align(fold(model)), x)[:, : expected.size(1)], expected)
    with using_threads(threads):
        assert_near(assert_exact(model, calibration, x), expected, 0.06)


@pytest.mark.parametrize(("height", "width"), [(3, 700), (700, 2), (70, 71), (7, 7), (13, 14)])
def test_rows_wider_than_a_tile_and_deep_sums(height, width):
    options = {"stages": [[96, 1, 1, 4], [192, 1, 2, 2]], "stem_width": 96, "groups": 1, **HEADLESS}
    x = torch.randn(1, 3, height, width)
    with using_threads(3):
        assert_exact(create("enhanced_addressnet_20", **options), x, x)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZABLE)
def test_every_model_stays_near_float32(name):
    model, x = create(name), torch.randn(2, 3, 32, 24)
    fast = in_int8(model, x)
    assert fast.dtype == torch.int8
    assert 0 < error(fast(x), optimize_for_inference(model)(x)) < 0.06
    assert (COPY in fast.program.steps[:, 0]) == name.startswith("shiftresnet")


@pytest.mark.parametrize("depth", [1, 2], ids=["joined", "summed"])
def test_a_shift_of_a_signed_map_whose_parts_differ_in_scale(depth):
    model = timm.create_model("enhanced_addressnet_20", stages=[[48, depth, 1]], **HEADLESS)
    model.stages.append(address_block(48, 10, 1, 1, 0))
    model, x = scramble_norms(model).eval(), torch.randn(1, 3, 2, 3)
    model.stages[0][0].bn2.weight.data *= 8
    assert error(assert_exact(model, x, x), model(x)) < 0.03
    assert_near(optimize_for_inference(model)(x), model(x))


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_products_are_summed_without_saturating(sign):
    """Two products of 255 and 127 overflow 16 bits. Here every product is one."""
    model = timm.create_model(
        "address_mobilenet_025", stem_width=512, stages=[[4, 1, 1]], **HEADLESS
    )
    block, x = (
        model.eval().stages[0][0],
        torch.tensor([1.0, -1]).view(2, 1, 1, 1).repeat(1, 3, 1, 1),
    )
    model.stem.conv.weight.data.fill_(1 / 3)
    block.conv.weight.data.fill_(sign / 512)
    block.bn.bias.data.fill_(2)
    assert_near(assert_exact(model, x, x)[0], torch.full([4, 1, 1], 2.0 + sign), 0.01)


def test_input_far_outside_the_range_saturates():
    model, calibration = create(**TINY, **HEADLESS), torch.randn(2, 3, 9, 9)
    fast, positive = in_int8(model, calibration), torch.randn(1, 3, 9, 9) > 0
    at_the_ends = fast(torch.where(positive, calibration.max(), calibration.min()) * 1.01)
    for far in (1e3, 3e9, 3e38, torch.inf):
        assert torch.equal(
            assert_exact(model, calibration, torch.where(positive, far, -far)), at_the_ends
        )


def test_a_map_beyond_its_range_saturates():
    """The images' range is wide and the stem's is narrow, since their channels cancel."""
    model = timm.create_model("address_mobilenet_025", stages=[[4, 1, 1]], **HEADLESS).eval()
    model.stem.conv.weight.data.fill_(1)
    model.stages[0][0].conv.weight.data.fill_(1)
    calibration = torch.tensor([[127, -128, 2.0], [0, 0, 0]]).view(2, 3, 1, 1)
    x = torch.tensor([3.0, 30, 100]).view(3, 1, 1, 1).repeat(1, 3, 4, 4)
    assert_near(assert_exact(model, calibration, x), model(calibration).max().expand(3, 4, 2, 2))


@pytest.mark.parametrize("gain", [0, 1e-30, 1e6])
def test_dead_and_loud_layers(gain):
    model, x = create(stages=[[36, 2, 1]], **HEADLESS), torch.randn(2, 3, 6, 6)
    first, second = model.stages[0]
    for tensor in (first.bn1.weight, first.bn1.bias, second.bn2.weight):
        tensor.data *= gain
    assert error(assert_exact(model, x, x), model(x)) < 0.05


def test_nan_spoils_its_own_sample_alone():
    x = torch.randn(3, 3, 9, 9)
    for head in ({}, HEADLESS):
        fast, bad = in_int8(create(**TINY, **head), x), x.clone()
        bad[1, 2, 8, 8] = torch.nan
        with using_threads(2):
            assert fast(bad)[1].isnan().all() and torch.equal(fast(bad)[::2], fast(x)[::2])


def test_calibration_in_any_form_gives_the_same_model():
    model, x = create(**TINY), torch.randn(4, 3, 8, 8).half().float()
    expected = in_int8(model, [x])(x)
    loader = DataLoader(TensorDataset(x, torch.zeros(4)), batch_size=4)
    for same in (x, loader, iter([x[:0], x]), [x.half()], [x.double().requires_grad_()]):
        assert torch.equal(in_int8(model, same)(x), expected)
    with torch.autocast("cpu"), torch.inference_mode():
        assert torch.equal(in_int8(model, x)(x), expected)
    assert error(in_int8(model, [x / 9, x, x / 9])(x), expected) < 0.03


def test_bad_calibration_gets_its_cause():
    model, x = create(**TINY), torch.randn(2, 3, 8, 8)
    black = torch.tensor([-1.9, -1.8, -1.6]).view(3, 1, 1).expand_as(x)
    for calibration, message in [
        (None, "needs calibration="),
        ([], "no images"),
        ([x[:0]], "no images"),
        ([x * 0], "constant"),
        ([black, black], "constant"),
        ([x, x / 0], "batch 1 holds NaN or infinity"),
        ([x * torch.nan], "batch 0 holds NaN"),
        ([x.sign() * 3e38], "gives NaN or infinity"),
        ([x[0]], r"shape \[batch, 3, height, width\], got \[3, 8, 8\]"),
        ([x.byte()], "floating-point images, got torch.uint8"),
        ([{"image": x}], "must be a tensor, or a sequence that starts with one; got dict"),
        ("photos/", "batches of images, got str"),
    ]:
        with pytest.raises(ValueError, match=message):
            in_int8(model, calibration)
    with pytest.raises(ValueError, match=r"only for dtype=torch\.int8"):
        optimize_for_inference(model, calibration=x)
    model.stem.bn.bias.data[0] = -torch.inf
    with pytest.raises(ValueError, match="infinite weights"):
        in_int8(model, x)


def test_without_kernels_it_is_float32_and_says_so():
    model, x = create(**TINY), torch.randn(1, 3, 8, 8)
    with using_backend("reference"):
        fast = in_int8(model, x)
        assert fast.dtype == torch.float32 and torch.equal(fast(x), model(x))


def test_unnormalised_images_are_left_out_or_else_refused():
    model, x = create(**TINY, **HEADLESS), torch.randn(96, 3, 8, 8)
    raw = torch.rand(40, 3, 8, 8) * 255
    expected = in_int8(model, x)(x)
    for count in (1, 6):
        assert torch.equal(in_int8(model, [raw[:count], x])(x), expected)
    for calibration in ([x, raw], [x[:3], raw[:1]]):
        with pytest.raises(ValueError, match=r"off by more than 30% .* values are from 2.* to 25"):
            in_int8(model, calibration)
