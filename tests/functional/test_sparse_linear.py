import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_shift import native
from lit_shift.functional.cosine_linear import cosine_linear, sparse_cosine_linear
from lit_shift.functional.row_grad import Factors, RowGrad
from lit_shift.functional.sparse_linear import (
    sparse_linear,
    sparse_linear_grad_op,
    sparse_linear_op,
    sparse_linear_reference,
)
from lit_shift.functional.sparse_sgd import SgdOptions, SgdState, sparse_sgd, sparse_sgd_reference
from tests.support import assert_matches_reference, assert_near, thread_counts, using_threads

sizes = st.tuples(
    st.integers(0, 12),
    st.integers(1, 11),
    st.integers(1, 40),
    st.sampled_from([1, 3, 15, 16, 17, 63, 64, 65, 150, 300]),
)


def after_gaps(weight, momentum_buffer):
    """The weight, and a state in which row n was last updated n² + 1 steps ago."""
    return weight, SgdState(
        momentum_buffer, torch.tensor(2000.0), 1999 - torch.arange(len(weight)) ** 2.0
    )


def dense_gradient(factors, classes):
    spread = torch.zeros(len(factors.x), classes).double()
    return spread.scatter_add_(1, factors.active, factors.grad.double()).T @ factors.x.double()


@pytest.mark.usefixtures("_each_instruction_set")
@given(sizes, st.booleans(), thread_counts)
def test_values_and_gradients_match_the_reference(size, biased, threads):
    batch, count, classes, width = size
    active = torch.randint(classes, (batch, count))
    inputs = [torch.randn(width, batch).T, torch.randn(classes, width), torch.randn(classes)]
    with using_threads(threads):
        assert_matches_reference(
            lambda x, w, b=None: sparse_linear_op(x, w, b, active),
            lambda x, w, b=None: sparse_linear_reference(x, w, b, active),
            inputs[: 2 + biased],
        )


@pytest.mark.parametrize("classes", [5, 13, 200])
def test_cosines_match_the_dense_ones_whether_few_rows_are_active_or_most(classes):
    active = torch.randint(classes, (4, 3))
    active[:, 0] = classes - 1
    assert_matches_reference(
        lambda x, w: sparse_cosine_linear(x, w, None, active),
        lambda x, w: cosine_linear(x, w).gather(1, active),
        [torch.randn(4, 17), torch.randn(classes, 17)],
    )


@pytest.mark.usefixtures("_each_instruction_set")
@given(sizes, st.sampled_from([(0, False), (0.9, False), (0.9, True)]), thread_counts)
def test_the_update_and_the_norm_match_the_reference(size, momentum, threads):
    batch, count, classes, width = size
    grad = torch.randn(batch, count) * (torch.rand(batch, count) < 0.8)
    factors = Factors(grad, torch.randn(batch, width), torch.randint(classes, (batch, count)))
    options, dense = (
        SgdOptions(0.3, momentum[0], 0.1, momentum[1]),
        dense_gradient(factors, classes),
    )
    ours = [torch.randn(classes, width), torch.randn(classes, width) if momentum[0] else None]
    theirs = [None if tensor is None else tensor.double() for tensor in ours]
    dirty = torch.zeros(2, classes, dtype=torch.bool)
    states = after_gaps(*ours), after_gaps(*theirs)
    with using_threads(threads):
        sparse_sgd(factors, options, *states[0], dirty[0])
        assert_near(factors.norm(classes), dense.norm())
    sparse_sgd_reference(dense, options, *states[1], dirty[1])
    assert torch.equal(*dirty) and torch.equal(*(state.last_steps for _, state in states))
    for a, b in zip(ours, theirs, strict=True):
        if a is not None:
            assert_near(a, b)


@pytest.mark.parametrize("width", [5, 520])
@pytest.mark.parametrize(
    "pairs_per_class", [[2112], [32, 1024, 64, 0, 992], [7, 31, 33, 1, 2040], [1023, 1, 1025, 63]]
)
def test_popular_classes_get_all_their_pairs(pairs_per_class, width):
    """A GPU adds up aligned runs of 32 and of 1,024 pairs ahead. Class 1's gradients are zero."""
    classes, x = len(pairs_per_class), torch.randn(64, width)
    active = torch.arange(classes).repeat_interleave(torch.tensor(pairs_per_class))
    active = active[torch.randperm(len(active))].view(len(x), -1)
    factors = Factors(torch.randn(active.shape) * (active != 1), x, active)
    weight, dirty = torch.zeros(classes, width), torch.zeros(classes, dtype=torch.bool)
    sparse_sgd(factors, SgdOptions(1, 0, 0, False), *after_gaps(weight, None), dirty)
    expected = dense_gradient(factors, classes)
    assert_near(weight, -expected)
    assert torch.equal(dirty, expected.any(1))
    assert torch.equal(factors.dense(weight), -weight)


@pytest.mark.gpu_kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("width", "offset"), [(520, 0), (520, 1), (12, 0)])
def test_a_gpu_takes_rows_of_each_type_at_any_alignment(dtype, width, offset):
    def stored(*shape):
        return torch.randn(offset + math.prod(shape)).to(dtype)[offset:].view(shape)

    x, active, grad = torch.randn(3, width), torch.randint(9, (3, 70)), torch.randn(3, 70)
    weight, momentum_buffer, dirty = (
        stored(9, width),
        stored(9, width),
        torch.zeros(9, dtype=torch.bool),
    )
    exact = [tensor.double() for tensor in (weight, momentum_buffer)]
    logits = sparse_linear_reference(x, exact[0], None, active)
    assert_near(sparse_linear(x, weight, None, active), logits)
    dx = (grad.double()[:, None] @ exact[0][active])[:, 0]
    assert_near(sparse_linear_grad_op(grad, x, weight, active, False), dx)
    factors, options = Factors(grad, x, active), SgdOptions(0.3, 0.9, 0.1, True)
    tolerance = max(torch.finfo(dtype).eps, 2e-5)
    assert_near(factors.dense(weight), dense_gradient(factors, 9), tolerance)
    sparse_sgd(factors, options, *after_gaps(weight, momentum_buffer), dirty)
    sparse_sgd_reference(dense_gradient(factors, 9), options, *after_gaps(*exact), dirty)
    assert_near(torch.stack([weight, momentum_buffer]), torch.stack(exact), tolerance)


def operands():
    learned = [torch.randn(shape, requires_grad=True) for shape in [(3, 5), (20, 5), (20,)]]
    return *learned, torch.randint(20, (3, 4))


def test_opcheck():
    x, weight, bias, active = operands()
    torch.library.opcheck(sparse_linear_op, (x, weight, bias, active))
    for of_weight in (False, True):
        arguments = (torch.randn(3, 4), x.detach(), weight.detach(), active, of_weight)
        torch.library.opcheck(sparse_linear_grad_op, arguments)


def test_second_derivatives():
    x, weight, bias, active = operands()
    results = []
    for function in (sparse_linear, sparse_linear_reference):
        out = function(x, weight, bias, active).square().sum()
        (dx,) = torch.autograd.grad(out, x, create_graph=True)
        results.append(torch.autograd.grad(dx.square().sum(), (x, weight, bias)))
    torch.testing.assert_close(*results)


def test_a_factored_gradient_accumulates_as_factors_and_reads_as_the_dense_one():
    x, weight, bias, active = operands()
    (once,) = torch.autograd.grad(sparse_linear(x, weight, bias, active).sum(), weight)
    features = x.detach().clone()
    for chosen in (active[:, :1], active[:, 1:]):
        sparse_linear(features, weight, bias, chosen, factored_grad=True).sum().backward()
    features.zero_()
    assert isinstance(weight.grad, RowGrad)
    assert len(weight.grad.factors().x) == 6
    weight.grad.mul_(-2)
    assert_near(weight.grad.norm(), 2 * once.norm())
    assert weight.grad.factors()
    weight.grad.neg_()
    assert weight.grad.factors() is None
    sparse_linear(x, weight, bias, active, factored_grad=True).sum().backward()
    assert_near(weight.grad, 3 * once)


def test_factors_never_outgrow_the_dense_gradient():
    x, weight, bias, active = operands()
    for _ in range(8):
        sparse_linear(x, weight, bias, active, factored_grad=True).sum().backward()
    assert weight.grad.factors() is None


@pytest.mark.gpu_kernels
def test_a_gpu_gives_nan_for_a_class_out_of_range_and_stays_in_bounds():
    x, weight, _, active = operands()
    active[1, 2:] = torch.tensor([-1, 20])
    out = sparse_linear(x, weight, None, active)
    out.sum().backward()
    assert torch.equal(out.isnan(), (active < 0) | (active >= 20))
    assert x.grad[1].isnan().all() and weight.grad.isfinite().all()


@pytest.mark.parametrize("wrong", [-1, 20])
@pytest.mark.cpu_kernels
def test_a_class_out_of_range_is_refused(wrong):
    x, weight, bias, active = operands()
    active[1, 2] = wrong
    with pytest.raises(RuntimeError, match=rf"class {wrong} is not in \[0, 20\)"):
        sparse_linear(x, weight, bias, active)


@pytest.mark.cpu_kernels
def test_the_selection_kernels_check_their_arguments():
    x, active = torch.randn(2, 8), torch.empty(2, 3, dtype=torch.int64)
    windows, codes = torch.arange(8).int().view(2, 4), torch.zeros(1, 1, 16, 4, dtype=torch.uint8)
    lookup = native.kernels().wta_lookup
    with pytest.raises(RuntimeError, match=r"coordinate 8 is not in \[0, 8\)"):
        lookup(x, windows + 1, codes, *torch.ones(2, 10), None, 1, 0, 0, active)
    with pytest.raises(RuntimeError, match=r"codes must have shape \[2, 1, 16, 4\]"):
        lookup(x, windows, codes, *torch.ones(2, 65), None, 1, 0, 0, active)
    with pytest.raises(RuntimeError, match="cannot choose 3 of 2 classes"):
        lookup(x, windows, codes, *torch.ones(2, 2), None, 1, 0, 0, active)
