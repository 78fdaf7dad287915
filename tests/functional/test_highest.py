import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_shift.functional.highest import highest
from tests.support import rough_matrix

pytestmark = pytest.mark.cpu_kernels


@given(st.data(), st.integers(3000, 3020), st.sampled_from([1, 2, 11, 12]))
def test_it_gives_torchs_values_with_distinct_classes_and_their_gradient(data, classes, k):
    logits = data.draw(rough_matrix(24, classes)).view(2, 12, classes).requires_grad_()
    values, found = highest(logits, k)
    for expected in (logits.topk(k).values, logits.gather(2, found)):
        torch.testing.assert_close(values, expected, rtol=0, atol=0, equal_nan=True)
    (grad,) = torch.autograd.grad(values.sum(), logits)
    assert torch.equal(grad.nonzero()[:, 2], found.sort().values.flatten())
