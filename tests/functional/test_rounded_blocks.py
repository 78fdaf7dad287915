"""Blocks whose GEMMs may round their factors to bfloat16, as under autocast on a CPU."""

from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_shift import native
from tests.functional.test_blocks import chain, pair
from tests.support import assert_near, examples, sides, thread_counts, using_threads

pytestmark = pytest.mark.cpu_kernels


def results(blocks, inputs, grad):
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    out = blocks(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, grad.to(out.dtype))]


def in_small_integers(operands):
    """One block in which every factor is an integer that bfloat16 holds exactly."""
    parameters, stats = [], []
    for (weight,), eps in ((operands.weight1, 0.25), (operands.weight2, 0.5)):
        signs = weight.sign() * (torch.rand_like(weight) < 5 / weight.size(1))
        ones = torch.ones(len(weight))
        parameters += [signs, ones, torch.randint_like(ones, -1, 2)]
        stats.append([torch.stack([0 * ones, ones - eps])])
    exact = operands._replace(running_stats1=stats[0], running_stats2=stats[1], eps1=0.25, eps2=0.5)
    return exact.with_inputs(None, *parameters)


@examples(60)
@given(st.data(), st.integers(1, 3), sides, sides, thread_counts, st.booleans())
def test_factors_that_need_no_rounding_give_the_reference(data, groups, h, w, threads, wide):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    widths = st.sampled_from([15, 31, 45, 48, 63, 287]) if wide else st.integers(1, 37)
    inputs = data.draw(widths.filter(lambda width: not wide or width >= 48))
    added = data.draw(st.just(0) | widths)
    shape = data.draw(widths), added, data.draw(st.integers(1, 2)) if added else 1
    moves = data.draw(st.lists(st.integers(-1, 1), min_size=2 * groups, max_size=2 * groups))
    operands = in_small_integers(chain(inputs * groups, groups, moves, [shape], slices=1))
    op, reference = pair(operands._replace(bfloat16=True))
    batch = data.draw(st.integers(1, 2 if h * w > 100 else 5))
    tensors = [torch.randint(3, (batch, inputs * groups, h, w)).float(), *operands.parameters()]
    grad = torch.randint_like(reference(*tensors), -1, 2)
    with using_threads(threads):
        ours = results(op, tensors, grad)
    for own, expected in zip(ours, results(reference, tensors, grad), strict=True):
        torch.testing.assert_close(own, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("inputs", "depth", "side"), [(11, 35, 37), (63, 95, 9)])
def test_rounding_errs_less_than_plain_autocast_and_only_where_it_pays(inputs, depth, side):
    operands = chain(2 * inputs, 2, [0, 1, -1, 0], [(depth, 0, 1), (depth, 31, 2)], slices=1)
    tensors = [torch.randn(3, 2 * inputs, side, side).relu(), *operands.parameters()]
    (float32, reference), (rounded, _) = pair(operands), pair(operands._replace(bfloat16=True))
    grad = torch.randn_like(reference(*tensors))
    exact = results(reference, [tensor.double() for tensor in tensors], grad)
    plain = results(lambda x, *rest: reference(x.bfloat16(), *rest), tensors, grad)
    ours = results(rounded, tensors, grad)

    def error(found):
        return sum((a - b).norm() / b.norm() for a, b in zip(found, exact, strict=True))

    assert_near(ours[0], exact[0].float(), 0.03)
    assert error(ours) < error(plain)
    pays = native.kernels().has_bfloat16() and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    assert torch.equal(ours[0], float32(*tensors)) != pays
