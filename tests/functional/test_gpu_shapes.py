"""Shapes that cross the GPU kernels' tiles and spans, and the 16-bit types that only they take."""

import copy

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_shift.functional import wta_hash
from lit_shift.functional.row_grad import Factors
from lit_shift.functional.shift import shift_op, shift_reference
from lit_shift.functional.shift_conv import shift_conv_op, shift_conv_reference
from lit_shift.functional.sparse_adamw import AdamWOptions, AdamWState, sparse_adamw
from lit_shift.functional.sparse_linear import sparse_linear_op, sparse_linear_reference
from lit_shift.functional.sparse_sgd import SgdOptions, SgdState, sparse_sgd
from lit_shift.functional.wta_sample import LOG2_UNIT
from lit_shift.functional.wta_select import Selection
from tests.functional import test_wta_sample, test_wta_select
from tests.functional.test_blocks import chain, pair
from tests.samples import TINY
from tests.support import (
    OpLog,
    assert_matches_reference,
    assert_near,
    move_lists,
    needs_sm_80,
    output_and_grads,
    using_backend,
    windows,
)

pytestmark = pytest.mark.gpu_kernels
halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def assert_rounds_once(op, reference, inputs, dtypes, readers=None):
    """The inputs are exact in the type and sums are float32, so only the result is rounded.

    `readers` counts how often a shift reads each element of the first input. As in plain PyTorch,
    the gradient of one that is read several times is a sum of rounded terms.
    """
    dtype, results = next(d for d in dtypes if d != torch.float32), []
    for function, kinds in ((op, dtypes), (reference, [torch.float64] * len(inputs))):
        leaves = [t.to(dtype).to(k).requires_grad_() for t, k in zip(inputs, kinds, strict=True)]
        out = function(*leaves)
        grad = torch.arange(out.numel()).cos().view(out.shape).to(dtype).to(out.dtype)
        results.append([out, *torch.autograd.grad(out, leaves, grad)])
    if readers is not None:
        dx, exact = results[0][1], results[1][1]
        assert_near(dx, exact, 0.51 * (readers.max().item() + 1) * torch.finfo(dtype).eps)
        results[0][1] = dx.where(readers < 2, exact.to(dtype))
    for a, b in zip(*results, strict=True):
        assert_near(a, b, max(0.51 * torch.finfo(a.dtype).eps, 2e-5))


@halves
@given(st.data(), st.integers(1, 2), st.integers(1, 9), st.integers(1, 9), move_lists)
def test_16_bit_convolutions(dtype, data, groups, height, width, moves):
    depth = len(moves) // 2 * data.draw(st.sampled_from([1, 5, 17, 33]))
    outputs = groups * data.draw(st.sampled_from([1, 15, 17, 70]))
    settings = (moves, depth // 2, groups, data.draw(st.integers(1, 2)))
    x = torch.randn(data.draw(st.integers(1, 3)), groups * depth, height, width)
    assert_rounds_once(
        lambda *t: shift_conv_op(*t, None, *settings),
        lambda *t: shift_conv_reference(*t, None, *settings),
        [x, torch.randn(outputs, depth, 1, 1), torch.randn(outputs)],
        [dtype, torch.float32, torch.float32],
        torch.func.grad(lambda x: shift_reference(x, *settings[:2]).sum())(x),
    )
    assert_rounds_once(
        lambda x: shift_op(x, moves, 1), lambda x: shift_reference(x, moves, 1), [x], [dtype]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@given(st.integers(1, 5), st.sampled_from([4, 6, 7, 8, 10, 15, 16, 23, 24, 28]), move_lists)
def test_a_stride_over_rows_of_whole_chunks_of_halves_and_of_neither(dtype, height, width, moves):
    """Small whole numbers, whose sums are exact."""
    depth = len(moves)
    x, weight = torch.randint(-3, 4, (2, depth, height, width)), torch.randint(2, (2, depth, 1, 1))
    grad = torch.randint(-3, 4, (2, 2, (height + 1) // 2, (width + 1) // 2))
    results = []
    for conv, kind in ((shift_conv_op, dtype), (shift_conv_reference, torch.float32)):
        leaves = x.to(kind).requires_grad_(), weight.float().requires_grad_()
        out = conv(*leaves, None, None, moves, 1, 1, 2)
        results.append([out, *torch.autograd.grad(out, leaves, grad.to(kind))])
    torch.testing.assert_close(*results, rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_odd_planes_last_chunk_takes_nothing_from_the_next_plane(dtype):
    x, weight = torch.randn(2, 6, 7, 7).to(dtype), torch.randn(6, 3, 1, 1, requires_grad=True)
    out = shift_conv_op(x, weight, None, None, [0, 0], 0, 2, 1)
    grad = torch.randn_like(out)
    grad[:, 3:] = torch.inf
    (dw,) = torch.autograd.grad(out, weight, grad)
    expected = torch.einsum("nohw,nihw->oi", grad[:, :3].double(), x[:, :3].double())
    assert_near(dw[:3, :, 0, 0], expected)


@halves
def test_16_bit_weights_of_the_head(dtype):
    x, weight, active = torch.randn(5, 300), torch.randn(9, 300), torch.randint(9, (5, 4))
    assert_rounds_once(
        lambda *t: sparse_linear_op(*t, active),
        lambda *t: sparse_linear_reference(*t, active),
        [x, weight, torch.randn(9)],
        [torch.float32, dtype, dtype],
    )
    factors, states = Factors(torch.randn(5, 4), x, active), torch.randn(2, 9, 300).to(dtype)
    exact = states.float()
    for grad, state in ((factors, states), (factors.dense(weight), exact)):
        velocity = SgdState(state[1], torch.tensor(9.0), torch.arange(9.0))
        sparse_sgd(grad, SgdOptions(0.5, 0.9, 0.1, True), state[0], velocity, torch.zeros(9).bool())
    assert_near(states, exact, 0.51 * torch.finfo(dtype).eps)


@halves
@pytest.mark.parametrize("size", [(7, 6), (5, 7), (5, 8)])
def test_16_bit_blocks_are_as_precise_as_plain_pytorch(dtype, size):
    """A ReLU input that rounds across zero spoils one draw, so most of them must be."""
    draws = 5 if torch.cuda.is_available() else 1
    assert sum(is_as_precise(dtype, size) for _ in range(draws)) > draws / 2


def is_as_precise(dtype, size):
    operands = chain(8, 2, [0, 1, -1, 0], [(9, 0, 1), (9, 3, 2)])
    x, results = torch.randn(4, 8, *size).to(dtype), []
    op, reference = pair(operands)
    for function, kind in ((op, dtype), (reference, dtype), (reference, torch.float32)):
        leaves = [t.clone().requires_grad_() for t in (x.to(kind), *operands.parameters())]
        out = function(*leaves)
        grads = torch.autograd.grad(out.float().square().sum(), leaves)
        results.append([out, torch.cat([grad.float().flatten() for grad in grads])])
    return all(
        (ours - exact).norm() < 1.5 * (plain - exact).norm()
        for ours, plain, exact in zip(*results, strict=True)
    )


@pytest.mark.parametrize(
    ("channels", "blocks", "shape"),
    [
        (100, [(70, 0, 1)], (4, 6, 6)),
        (2, [(1, 0, 1)], (3, 40, 40)),
        (3, [(20, 2, 2), (3, 1, 1), (2, 2, 2)], (3, 16, 28)),
        (2, [(1, 0, 1)] * 33, (2, 2, 3)),
    ],
)
def test_blocks_past_a_tile_a_ring_and_a_batch_of_jobs(channels, blocks, shape):
    operands = chain(channels, 1, [0, 1, -1, 0], blocks)
    x = torch.randn(shape[0], channels, *shape[1:])
    assert_matches_reference(*pair(operands), [x, *operands.parameters()], 1e-4)


@pytest.mark.parametrize("start", [1, 2, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_map_that_starts_at_any_address(dtype, start):
    x, weight = torch.randn(start + 2 * 8 * 64).to(dtype)[start:], torch.randn(6, 4, 1, 1)
    x, settings = x.view(2, 8, 8, 8), (None, None, [0, 1, -1, 0], 2, 2, 1)
    assert torch.equal(*(shift_conv_op(own, weight, *settings) for own in (x, x.clone())))
    operands = chain(8, 2, [0, 1, -1, 0], [(3, 0, 1)])
    op, _ = pair(operands)
    assert torch.equal(op(x, *operands.parameters()), op(x.clone(), *operands.parameters()))


@needs_sm_80
def test_float32_rounds_to_tf32_only_if_torch_allows_it(monkeypatch):
    """Its factors then have float16's precision, and are rounded to the nearest."""
    inputs = [torch.randn(2, 40, 7, 6), torch.randn(18, 20, 1, 1)]
    settings = (None, None, [0, 1, -1, 0], 5, 2, 1)

    def results(function, dtype):
        return output_and_grads(lambda *t: function(*t, *settings), inputs, dtype)

    exact, plain = (
        results(shift_conv_reference, torch.float64),
        results(shift_conv_op, torch.float32),
    )
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    for fast, careful, right in zip(
        results(shift_conv_op, torch.float32), plain, exact, strict=True
    ):
        assert (careful - right).norm() < 1e-6 * right.norm()
        assert 1e-4 < (fast - right).norm() / right.norm() < 4e-4


@halves
@pytest.mark.parametrize("training", [True, False])
def test_a_model_with_16_bit_weights_runs_natively(dtype, training):
    """A ReLU that rounding flips changes a whole gradient, so the median of some inputs counts."""
    model = timm.create_model("addressnet_20", **TINY).to(dtype).train(training)

    def results(x, backend, kind):
        own = copy.deepcopy(model).to(kind)
        with using_backend(backend), OpLog() as log:
            out = own(x.to(kind))
            grads = torch.autograd.grad(out.float().square().sum(), list(own.parameters()))
        state = [t for t in own.buffers() if t.is_floating_point()]
        assert {t.dtype for t in (out, *grads, *state)} == {kind}
        assert log.ours == ["stem", "blocks", "blocks_grad", "stem_grad"] * (backend == "native")
        return [torch.cat([t.flatten() for t in ts]) for ts in ([out], grads, state)]

    def errors(x):
        exact = results(x, "reference", torch.float32)
        sides = [results(x, backend, dtype) for backend in ("reference", "native")]
        return [[(a - b).norm().item() for a, b in zip(s, exact, strict=True)] for s in sides]

    inputs = torch.randn(7, 3, 3, 6, 5).to(dtype)
    plain, ours = torch.tensor([errors(x) for x in inputs]).median(0).values
    assert (ours <= 2 * plain).all()


@pytest.mark.parametrize(("classes", "width", "sections"), [(9000, 24, 6), (600, 13000, 300)])
def test_selection_past_one_block_of_classes_and_of_features(classes, width, sections):
    hasher = wta_hash.lookup_hasher(windows(0, width, sections, 16))
    weight = (
        torch.randn(classes, width) if width < 100 else torch.randn(1, width).repeat(classes, 1)
    )
    weight[:40].normal_()
    selection = Selection(classes, 20, torch.randint(classes, (9, 1)), 7, 5, 20)
    arguments = (torch.randn(9, width), weight, hasher, torch.rand(2, classes), selection)
    active = test_wta_select.select(*arguments)
    with using_backend("reference"):
        assert torch.equal(active, test_wta_select.select(*arguments))


def assert_draws_as_the_reference(x, weight, sections, terms, count, num_sampled, min_probability):
    forced = torch.randint(-1, len(weight), (len(x), 2)) if num_sampled + 2 <= count else None
    test_wta_sample.assert_draws_as_the_reference(
        *test_wta_sample.arguments(
            x, weight, sections, terms, count, num_sampled, min_probability, forced
        )
    )


@pytest.mark.parametrize(
    ("batch", "classes", "width", "sections", "count", "num_sampled", "min_probability"),
    [
        (260, 300, 24, 6, 8, 4, 0.01),  # more samples than a block takes
        (3, 700, 600, 141, 8, 4, 0.01),  # several chunks and slabs
        (2, 5000, 24, 6, 2100, 1000, 0.01),  # more than are sorted in shared memory
        (3, 9001, 24, 6, 30, 30, 0.3),  # none are certain, and the threshold is a lucky key
    ],
)
def test_draws_past_a_block_and_a_chunk(
    batch, classes, width, sections, count, num_sampled, min_probability
):
    x, weight = torch.randn(batch, width), torch.randn(classes, width)
    terms = torch.stack([torch.rand(classes) / sections, torch.randn(classes)]) * LOG2_UNIT
    assert_draws_as_the_reference(x, weight, sections, terms, count, num_sampled, min_probability)


@pytest.mark.parametrize("prior", ["high where surveyed", "low where surveyed", "huge"])
def test_draws_where_the_survey_misleads(prior):
    priors = test_wta_select.PRIORS[prior](torch.arange(9001)) * 40
    terms = torch.stack([torch.rand(9001) * LOG2_UNIT / 4, priors])
    assert_draws_as_the_reference(torch.randn(2, 24), torch.randn(9001, 24), 6, terms, 60, 30, 0)


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        ((0, 0), (1e12, -torch.inf)),  # the odd classes' priors are clamped, and cancel their sums
        ((0, -5), (-1e12, 2.0**28)),  # or their sums' terms are
        ((0, -(2.0**28)), (torch.nan, 0)),
    ],
)
def test_draws_keep_classes_whose_scores_lie_above_their_estimates(usual, odd):
    """Each pair is a gain and a prior."""
    x, weight = torch.tensor([[0.0, 128] * 12]), torch.randn(9000, 24)
    terms = torch.tensor([usual] * 9000).T.float().contiguous()
    terms[:, 8::16] = torch.tensor(odd)[:, None]
    weight[8::16] += x[0]
    assert_draws_as_the_reference(x, weight, 6, terms, 60, 30, 1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("offset", [0, 1])
def test_adamw_of_popular_classes_in_wide_rows(dtype, offset):
    """Runs of 32 and of 1,024 pairs are added up ahead, and a row is two stretches or three.

    Class 1's gradients are zero. Only the second moment starts at the offset.
    """
    active = torch.arange(4).repeat_interleave(torch.tensor([3, 70, 2100, 3])).view(64, -1)
    factors = Factors(torch.randn(active.shape) * (active != 1), torch.randn(64, 520), active)
    weight, exp_avg = torch.randn(2, 5, 520).to(dtype)
    exp_avg_sq = (torch.rand(offset + 5 * 520) + 1).to(dtype)[offset:].view(5, 520)
    ours = [weight, exp_avg, exp_avg_sq, torch.tensor(9.0), torch.tensor([8.0, 2, 3, 7, 1])]
    exact, options = [tensor.double() for tensor in ours], AdamWOptions(0.1, 0.9, 0.99, 1e-3, 0.1)
    for grad, state in ((factors, ours), (factors.dense(weight.float()), exact)):
        dirty = torch.zeros(5, dtype=torch.bool)
        sparse_adamw(grad, options, state[0], AdamWState(*state[1:]), dirty)
        assert dirty.tolist() == [True, False, True, True, False]
        assert state[-1].tolist() == [9, 2, 9, 9, 1]
    for actual, expected in zip(ours, exact, strict=True):
        assert_near(actual, expected, max(0.51 * torch.finfo(dtype).eps, 2e-5))
