import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_shift.functional import wta_hash, wta_select
from lit_shift.functional.wta_select import Selection
from lit_shift.wta.seeded import class_order
from tests.support import (
    hashers,
    rough_matrix,
    thread_counts,
    using_backend,
    using_threads,
    windows,
)


def select(x, weight, hasher, terms, selection):
    codes = wta_hash.hash_into(hasher.allocate_codes(len(weight)), weight, hasher)
    if hasher.dtype == torch.uint8:
        return wta_select.select_by_lookup(x, hasher, codes, terms, selection)
    tables = wta_hash.fill_tables(hasher.allocate_tables(len(weight)), codes)
    return wta_select.select_by_votes(x, hasher, codes, tables, selection)


@pytest.mark.usefixtures("_each_instruction_set")
@given(st.data(), st.integers(0, 21), st.integers(1, 500), st.integers(2, 70), thread_counts)
def test_selection_matches_the_reference(data, batch, classes, width, threads):
    hasher, count = data.draw(hashers(width)), data.draw(st.integers(1, classes))
    x, weight = data.draw(rough_matrix(batch, width)), data.draw(rough_matrix(classes, width))
    terms = data.draw(rough_matrix(2, classes))
    forced = data.draw(st.sampled_from([None, torch.randint(-1, classes, (batch, 2))]))
    order = (*class_order(count, classes), data.draw(st.integers(0, classes - 1)))
    arguments = (x, weight, hasher, terms, Selection(classes, count, forced, *order))
    with using_threads(threads):
        active = select(*arguments)
    with using_backend("reference"):
        assert torch.equal(active, select(*arguments))
    assert active.shape == (batch, count)
    assert (active.diff() > 0).all()
    if forced is not None and count >= 2:
        assert ((active[:, None] == forced[..., None]).any(2) | (forced < 0)).all()


def assert_selects_as_the_reference(x, weight, sections, terms, count, window=16):
    batch, classes = len(x), len(weight)
    hasher = wta_hash.lookup_hasher(windows(0, x.size(1), sections, window))
    forced = torch.randint(-1, classes, (batch, 2))
    selection = Selection(classes, count, forced, *class_order(0, classes), count % classes)
    active = select(x, weight, hasher, terms, selection)
    with using_backend("reference"):
        assert torch.equal(active, select(x, weight, hasher, terms, selection))


@pytest.mark.parametrize(
    ("batch", "classes", "width", "sections", "window"),
    [
        (300, 700, 40, 9, 16),  # more samples than a GPU's block takes
        (5, 200, 512, 128, 16),
        (5, 200, 16, 301, 2),  # a coordinate wins more often than a byte counts
        (140, 130, 1100, 141, 15),  # coordinates in several slabs
        (5, 200, 1200, 67, 13),  # more coordinates than the sections have places
    ],
)
def test_lookup_over_many_samples_sections_or_coordinates(batch, classes, width, sections, window):
    x, weight = torch.randn(batch, width), torch.randn(classes, width)
    weight[0] = torch.arange(width)
    assert_selects_as_the_reference(x, weight, sections, torch.rand(2, classes) * 20, 7, window)


def test_lookup_of_more_classes_than_a_gpu_sorts_in_shared_memory():
    x, weight = torch.randn(2, 24), torch.randn(2500, 24)
    assert_selects_as_the_reference(x, weight, 6, torch.rand(2, 2500) * 20, 2100)


PRIORS = {
    "even": lambda n: n * 0.0,
    "falling": lambda n: -n * 1.0,
    # A GPU guesses a threshold from the first of every few tiles of 32 classes.
    "high where surveyed": lambda n: ((n % 256 < 64) & (n % 16 < 8)) * 1e4,
    "low where surveyed": lambda n: (n % 16 >= 8) * 1e4,
    "mostly masked": lambda n: torch.zeros(len(n)).masked_fill(n % 200 > 0, -torch.inf),
    "huge": lambda n: torch.randn(len(n)) * 1e7 - 2e7,
}


@pytest.mark.parametrize("gain", [0, 16, 1e6])
@pytest.mark.parametrize("prior", PRIORS)
def test_lookup_among_many_classes_however_the_best_are_spread(prior, gain):
    classes = 9001
    x, weight = torch.randn(3, 24), torch.randn(classes, 24)
    x[1] = 0
    terms = torch.stack([torch.rand(classes) * gain, PRIORS[prior](torch.arange(classes))])
    assert_selects_as_the_reference(x, weight, 6, terms, 60)


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        ((1e-3, 0), (1e-3, -0.5)),  # truncation raises the odd scores to zero
        ((1, -(2.0**28)), (1, -torch.inf)),  # their priors are clamped
        ((0, -5), (-1e12, 2.0**28)),  # their sums' terms are, and then the priors cancel them
    ],
)
def test_lookup_keeps_classes_whose_scores_lie_above_their_estimates(usual, odd):
    """A GPU rules classes out by a float estimate. Each pair is a gain and a prior."""
    x = torch.tensor([[0.0, 128] * 12])  # one level to a unit
    terms = torch.tensor([usual] * 9000).T.float().contiguous()
    terms[:, 8::16] = torch.tensor(odd)[:, None]
    weight = torch.randn(9000, 24)
    weight[8::16] += x[0]
    assert_selects_as_the_reference(x, weight, 6, terms, 60)


@pytest.mark.usefixtures("_each_instruction_set")
def test_scores_past_sixteen_bits_do_not_wrap():
    hasher = wta_hash.lookup_hasher(windows(0, 32, 1500, 16))
    weight = torch.randn(100, 32)
    assert select(
        weight[:3], weight, hasher, torch.ones(2, 100), Selection(100, 1, None, 1, 0, 0)
    ).tolist() == [
        [0],
        [1],
        [2],
    ]


def test_lookup_scores_are_the_sum_of_the_values_at_the_winners():
    hasher = wta_hash.lookup_hasher(torch.tensor([[0, 1], [2, 3], [1, 2]], dtype=torch.int32))
    weight = torch.tensor([[1.0, 0, 0, 1], [0, 2, 1, 0]])  # winners: 0, 3, 1 and 1, 2, 1
    codes = wta_hash.hash_into(hasher.allocate_codes(2), weight, hasher)
    x = torch.tensor([[0.0, 10, 100, 128]])  # its levels are its values, but 127 at the top
    scores = wta_select.lookup_scores_reference(x, hasher, codes, torch.tensor([[1.0, 2], [0, 5]]))
    chance = (0 + 10 + 100 + 127 + 10 + 100) // 2
    assert scores.tolist() == [[0 + 127 + 10 - chance, (10 + 100 + 10 - chance) * 2 + 5]]


def test_windows_of_zeros_cast_no_votes():
    hasher = wta_hash.votes_hasher(torch.tensor([[0, 1], [2, 3]], dtype=torch.int32), 1)
    weight = torch.tensor([[1.0, 0, 1, 0], [0, 1, 0, 1]])
    codes = wta_hash.hash_into(hasher.allocate_codes(2), weight, hasher)
    x = torch.tensor([[0.0, 0, 1, 2]])
    assert wta_select.votes_reference(x, hasher, codes, 2).tolist() == [[0, 1]]
