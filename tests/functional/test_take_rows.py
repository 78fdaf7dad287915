import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_shift.functional.take_rows import sums_in_full_precision, take_rows
from tests.support import HALF, assert_near


@settings(max_examples=20)
@given(st.integers(1, 40), st.sampled_from([1, 3, 16, 65]), st.integers(1, 50), st.booleans())
def test_the_rows_and_their_gradient_match_indexing(classes, width, count, factored):
    weight = torch.randn(classes, width, requires_grad=True)
    taken, grad = torch.randint(classes, (count,)), torch.randn(count, width)
    grad[::3] = 0
    rows = take_rows(weight, taken, factored)
    assert torch.equal(rows, weight[taken])
    found = torch.autograd.grad(rows, weight, grad)[0]
    assert_near(found + 0, torch.zeros_like(weight).index_add(0, taken, grad))


@pytest.mark.gpu_kernels
def test_a_16_bit_row_that_repeats_gets_its_whole_gradient():
    weight = torch.zeros(3, 8, dtype=HALF, requires_grad=True)
    assert sums_in_full_precision(weight)
    take_rows(weight, torch.ones(4096, dtype=torch.int64)).sum().backward()
    assert weight.grad[:, 0].tolist() == [0, 4096, 0]
