import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_shift.functional.screened_topk import Int8Rows, screened_topk
from lit_shift.functional.sparse_linear import sparse_linear_reference
from tests.support import assert_near, thread_counts, using_threads

pytestmark = pytest.mark.cpu_kernels


@pytest.mark.usefixtures("_each_instruction_set")
@given(st.data(), st.integers(1, 5), st.integers(1, 200), st.integers(1, 150), thread_counts)
def test_it_finds_the_highest_logits_of_the_reference(data, batch, classes, width, threads):
    count = data.draw(st.integers(1, classes))
    k, bias = data.draw(st.integers(1, count)), data.draw(st.sampled_from([None, 1]))
    bias = bias and torch.randn(classes)
    # One large weight in each row makes its steps coarse, so that 8 bits alone would rank wrongly.
    x, weight = torch.randn(batch, width), torch.randn(classes, width) + 3
    x[:, 0], weight[:, 0] = 1e-3, weight[:, 0] * data.draw(st.sampled_from([1, 100]))
    active = torch.rand(batch, classes).argsort(1)[:, :count].contiguous()
    with using_threads(threads):
        rounded = Int8Rows.of(weight, weight.mean(0))
        values, found = screened_topk(x, weight, bias, rounded, active, k)
    assert_near(values, sparse_linear_reference(x, weight, bias, active).topk(k).values)
    assert_near(values, sparse_linear_reference(x, weight, bias, found))
