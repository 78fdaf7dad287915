"""The head's kernels at sizes that are too large for the emulator."""

import pytest
import torch

from lit_shift import WTAHashHead
from lit_shift.functional.row_grad import Factors
from tests.support import assert_near, using_backend

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize(("classes", "batch"), [(1_000_000, 70), (100_000, 5000)])
def test_selection_matches_the_reference_when_the_batch_is_taken_in_pieces_or_not(classes, batch):
    head = WTAHashHead(512, classes, device="cuda")
    x = torch.randn(batch, 512, device="cuda")
    x[3] = 0
    with torch.no_grad():
        chosen = head.topk(x, 256)[1].sort().values
        with using_backend("reference"):
            assert torch.equal(chosen, head.topk(x, 256)[1].sort().values)


def test_a_gradient_under_skewed_classes_is_right_and_repeats():
    active = (1000 ** torch.rand(8192, 64, device="cuda")).long() - 1
    grad, x = torch.randn(8192, 64, device="cuda"), torch.randn(8192, 512, device="cuda")
    weight = x.new_empty(1000, 512)
    first, *others = (Factors(grad, x, active).dense(weight) for _ in range(5))
    spread = x.new_zeros(8192, 1000, dtype=torch.float64).scatter_add_(1, active, grad.double())
    assert_near(first, spread.T @ x.double())
    assert all(torch.equal(first, other) for other in others)
