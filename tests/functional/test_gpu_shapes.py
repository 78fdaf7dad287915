"""Shapes that cross the GPU kernels' tiles and spans, and the 16-bit types that only they take."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_shift.functional import wta_hash
from lit_shift.functional.row_grad import Factors
from lit_shift.functional.shift import shift_op, shift_reference
from lit_shift.functional.shift_conv import shift_conv_op, shift_conv_reference
from lit_shift.functional.sparse_linear import sparse_linear_op, sparse_linear_reference
from lit_shift.functional.sparse_sgd import Descent, sparse_sgd
from lit_shift.functional.wta_select import Choice
from tests.functional.test_blocks import chain, pair
from tests.functional.test_wta_select import select
from tests.support import assert_matches_reference, assert_near, move_lists, using_backend, windows

pytestmark = pytest.mark.gpu_kernels
halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def assert_rounds_once(op, reference, inputs, dtypes):
    """The inputs are exact in the type and sums are float32, so only the result is rounded."""
    dtype, results = next(d for d in dtypes if d != torch.float32), []
    for function, kinds in ((op, dtypes), (reference, [torch.float64] * len(inputs))):
        leaves = [t.to(dtype).to(k).requires_grad_() for t, k in zip(inputs, kinds, strict=True)]
        out = function(*leaves)
        grad = torch.arange(out.numel()).cos().view(out.shape).to(dtype).to(out.dtype)
        results.append([out, *torch.autograd.grad(out, leaves, grad)])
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
    )
    assert_rounds_once(
        lambda x: shift_op(x, moves, 1), lambda x: shift_reference(x, moves, 1), [x], [dtype]
    )


@halves
def test_16_bit_weights_of_the_head(dtype):
    x, weight, active = torch.randn(5, 300), torch.randn(9, 300), torch.randint(9, (5, 4))
    assert_rounds_once(
        lambda *t: sparse_linear_op(*t, active, None),
        lambda *t: sparse_linear_reference(*t, active),
        [x, weight, torch.randn(9)],
        [torch.float32, dtype, dtype],
    )
    factors, states = Factors(torch.randn(5, 4), x, active), torch.randn(2, 9, 300).to(dtype)
    exact = states.float()
    for grad, state in ((factors, states), (factors.dense(weight), exact)):
        sparse_sgd(grad, Descent(0.5, 0.9, 0.1, True), *state, torch.zeros(9, dtype=torch.bool))
    assert_near(states, exact, 0.51 * torch.finfo(dtype).eps)


@halves
def test_16_bit_blocks_are_as_precise_as_plain_pytorch(dtype):
    parameters, fixed, settings = chain(8, 2, [0, 1, -1, 0], [(9, 0, 1), (9, 3, 2)])
    x, results = torch.randn(4, 8, 7, 6).to(dtype), []
    op, reference = pair(fixed, None, settings)
    for function, kind in ((op, dtype), (reference, dtype), (reference, torch.float32)):
        leaves = [t.clone().requires_grad_() for t in (x.to(kind), *parameters)]
        out = function(*leaves)
        grads = torch.autograd.grad(out.float().square().sum(), leaves)
        results.append([out, torch.cat([grad.float().flatten() for grad in grads])])
    for ours, plain, exact in zip(*results, strict=True):
        assert (ours - exact).norm() < 1.5 * (plain - exact).norm()


@pytest.mark.parametrize(("channels", "depth", "shape"), [(70, 34, (2, 3, 3)), (2, 1, (3, 40, 40))])
def test_blocks_wider_and_longer_than_a_tile(channels, depth, shape):
    parameters, fixed, settings = chain(channels, 1, [0, 1, -1, 0], [(depth, 0, 1)])
    x = torch.randn(shape[0], channels, *shape[1:])
    assert_matches_reference(*pair(fixed, None, settings), [x, *parameters], 1e-4)


@pytest.mark.parametrize(("classes", "width", "sections"), [(9000, 24, 6), (600, 13000, 300)])
def test_selection_past_one_block_of_classes_and_of_features(classes, width, sections):
    hasher = wta_hash.lookup_hasher(windows(0, width, sections, 16))
    weight = (
        torch.randn(classes, width) if width < 100 else torch.randn(1, width).repeat(classes, 1)
    )
    weight[:40].normal_()
    choice = Choice(classes, 20, torch.randint(classes, (9, 1)), (7, 5, 20))
    arguments = (torch.randn(9, width), weight, hasher, torch.rand(2, classes), choice)
    active = select(*arguments)
    with using_backend("reference"):
        assert torch.equal(active, select(*arguments))
