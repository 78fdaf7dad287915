import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_shift.functional import wta_hash, wta_sample
from lit_shift.functional.wta_sample import LOG2_UNIT, Sampling
from lit_shift.functional.wta_select import Selection
from lit_shift.wta.seeded import class_order
from tests.support import rough_matrix, thread_counts, using_threads, windows


def arguments(x, weight, sections, terms, count, num_sampled, min_probability, forced=None, seed=3):
    classes, width = weight.shape
    hasher = wta_hash.lookup_hasher(windows(0, width, sections, min(width, 16)))
    codes = wta_hash.hash_into(hasher.allocate_codes(classes), weight, hasher)
    selection = Selection(classes, count, forced, *class_order(0, classes), count % classes)
    return (
        x,
        hasher,
        codes,
        terms,
        selection,
        Sampling(num_sampled, min_probability, torch.tensor(seed)),
    )


def assert_draws_as_the_reference(*given):
    actual, expected = wta_sample.sample_by_lookup(*given), wta_sample.sample_reference(*given)
    assert torch.equal(actual[0], expected[0]) and torch.equal(actual[1], expected[1])
    return actual


@pytest.mark.usefixtures("_each_instruction_set")
@given(st.data(), st.integers(1, 21), st.integers(3, 500), st.integers(2, 70), thread_counts)
def test_draws_match_the_reference(data, batch, classes, width, threads):
    forced = data.draw(st.sampled_from([None, torch.randint(-1, classes, (batch, 2))]))
    count = data.draw(st.integers(3, classes) | st.just(classes))
    num_sampled = data.draw(st.integers(1, count - 2 * (forced is not None)))
    x, weight = data.draw(rough_matrix(batch, width)), data.draw(rough_matrix(classes, width))
    terms = data.draw(rough_matrix(2, classes)) * data.draw(st.sampled_from([1, LOG2_UNIT]))
    min_probability, seed = (
        data.draw(st.sampled_from([0, 0.01, 0.5])),
        data.draw(st.integers(0, 1 << 40)),
    )
    sections = data.draw(st.integers(1, 40))
    with using_threads(threads):
        active, probabilities = assert_draws_as_the_reference(
            *arguments(
                x, weight, sections, terms, count, num_sampled, min_probability, forced, seed
            )
        )
    assert (active.diff() > 0).all()
    assert (probabilities > 0).all() and ((probabilities == 1).sum(1) >= count - num_sampled).all()
    if forced is not None:
        certain = active.masked_fill(probabilities < 1, -1)
        assert ((certain[:, None] == forced[..., None]).any(2) | (forced < 0)).all()


PRIORS = {
    "even": lambda n: n * 0.0,
    "Zipf": lambda n: -(n + 1.0).log2() * LOG2_UNIT,
    "rising": lambda n: n * LOG2_UNIT / 100,
    "mostly masked": lambda n: torch.zeros(len(n)).masked_fill(n % 200 > 0, -torch.inf),
}


@pytest.mark.parametrize(("batch", "gain"), [(2, 0), (9, LOG2_UNIT / 4)])
@pytest.mark.parametrize("prior", PRIORS)
def test_draws_among_many_classes(prior, batch, gain):
    classes = 9001
    terms = torch.stack([torch.rand(classes) * gain, PRIORS[prior](torch.arange(classes))])
    x, weight, forced = torch.randn(batch, 24), torch.randn(classes, 24), torch.arange(batch)
    assert_draws_as_the_reference(*arguments(x, weight, 6, terms, 60, 30, 1e-3, forced[:, None]))


@pytest.mark.cpu_kernels
def test_the_tail_is_the_noises_own():
    noise = wta_sample.noise_reference(torch.arange(2000), 1000)
    for octaves in (0, 0.3, 1, 2.5, 7.75):
        gap = torch.tensor(int(octaves * LOG2_UNIT))
        tail = wta_sample.tail_probability(gap).item()
        assert abs((noise > gap).double().mean() - tail) < 4 * math.sqrt(tail / noise.numel())
        assert 1 <= tail * 2**octaves < 1.07


@pytest.mark.cpu_kernels
@pytest.mark.parametrize(
    ("spread", "num_sampled", "min_probability"), [(0, 8, 0), (1, 8, 0), (9, 8, 0.02), (3, 3, 0.1)]
)
def test_each_class_counts_once_on_average(spread, num_sampled, min_probability):
    classes, draws = 100, 40_000
    terms = torch.stack([torch.zeros(classes), torch.randn(classes) * spread * LOG2_UNIT])
    active, probabilities = wta_sample.sample_by_lookup(
        *arguments(
            torch.ones(draws, 4),
            torch.randn(classes, 4),
            1,
            terms,
            12,
            num_sampled,
            min_probability,
        )
    )
    counts = torch.zeros(draws, classes).scatter_(1, active, 1 / probabilities)
    assert ((counts.mean(0) - 1).abs() <= 4.5 * counts.std(0) / math.sqrt(draws) + 1e-3).all()
    assert (counts.sum(1).mean() - classes).abs() < 0.02 * classes
