"""The head's kernels at sizes that are too large for the emulator."""

import pytest
import torch

from lit_shift import WTAHashHead
from lit_shift.functional.row_grad import Factors
from lit_shift.functional.sparse_adamw import AdamWOptions, AdamWState, sparse_adamw
from lit_shift.functional.wta_sample import LOG2_UNIT, sample_by_lookup, sample_reference
from tests.functional import test_wta_sample
from tests.support import assert_near, using_backend

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize(("classes", "batch"), [(1_000_000, 70), (100_000, 5000)])
def test_selection_matches_the_reference_when_the_batch_is_taken_in_pieces_or_not(classes, batch):
    head = WTAHashHead(512, classes, device="cuda", num_sampled=0)
    x = torch.randn(batch, 512, device="cuda")
    x[3] = 0
    with torch.no_grad():
        chosen, head.samples_seen = head.active_logits(x).classes, 0
        with using_backend("reference"):
            assert torch.equal(chosen, head.active_logits(x).classes)


def drawing(classes, batch, prior="Zipf", min_probability=32e-6):
    """The arguments of a training step's draw: 128 of 256 classes."""
    with torch.device("cuda"):
        x, weight = torch.randn(batch, 512), torch.randn(classes, 512)
        x[3] = 0
        priors = test_wta_sample.PRIORS[prior](torch.arange(classes))
        terms = torch.stack([torch.rand(classes) * LOG2_UNIT / 8, priors])
        forced = torch.randint(classes, (batch, 1))
        return test_wta_sample.arguments(x, weight, 128, terms, 256, 128, min_probability, forced)


@pytest.mark.parametrize(
    ("classes", "batch", "prior", "min_probability"),
    [
        (1_000_000, 256, "Zipf", 32e-6),
        (1_000_000, 70, "even", 0.01),  # only lucky classes are drawn
        (1_000_000, 70, "mostly masked", 32e-6),
        (100_000, 5000, "Zipf", 32e-5),  # in pieces
    ],
)
def test_draws_match_the_reference(classes, batch, prior, min_probability):
    test_wta_sample.assert_draws_as_the_reference(*drawing(classes, batch, prior, min_probability))


def test_a_captured_draw_follows_its_seed():
    given, graph = drawing(100_000, 70), torch.cuda.CUDAGraph()
    sample_by_lookup(*given)
    with torch.cuda.graph(graph):
        drawn = sample_by_lookup(*given)
    for _ in range(2):
        given[-1].seed.add_(70)
        graph.replay()
        assert all(map(torch.equal, drawn, sample_reference(*given)))


def test_a_gradient_under_skewed_classes_is_right_and_repeats():
    active = (1000 ** torch.rand(8192, 64, device="cuda")).long() - 1
    grad, x = torch.randn(8192, 64, device="cuda"), torch.randn(8192, 512, device="cuda")
    weight = x.new_empty(1000, 512)
    first, *others = (Factors(grad, x, active).dense(weight) for _ in range(5))
    spread = x.new_zeros(8192, 1000, dtype=torch.float64).scatter_add_(1, active, grad.double())
    assert_near(first, spread.T @ x.double())
    assert all(torch.equal(first, other) for other in others)


def test_adamw_under_skewed_classes_matches_the_reference():
    with torch.device("cuda"):
        active = (100_000 ** torch.rand(512, 256)).long() - 1
        factors = Factors(torch.randn(512, 256), torch.randn(512, 512), active)
        ours = [*torch.randn(2, 100_000, 512), torch.rand(100_000, 512) + 1, torch.tensor(50.0)]
        ours.append(torch.randint(1, 50, (100_000,)).float())
        dirty = torch.zeros(2, 100_000, dtype=torch.bool)
    exact, options = [tensor.double() for tensor in ours], AdamWOptions(0.1, 0.9, 0.99, 1e-3, 0.1)
    sparse_adamw(factors, options, ours[0], AdamWState(*ours[1:]), dirty[0])
    sparse_adamw(factors.dense(ours[0]), options, exact[0], AdamWState(*exact[1:]), dirty[1])
    for actual, expected in zip(ours, exact, strict=True):
        assert_near(actual, expected, 1e-4)
    assert torch.equal(*dirty)
