import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_shift.functional import wta_hash, wta_select
from lit_shift.functional.wta_select import Choice
from lit_shift.wta.seeded import class_order
from tests.support import (
    hashers,
    rough_matrix,
    thread_counts,
    using_backend,
    using_threads,
    windows,
)


def select(x, weight, hasher, terms, choice):
    codes = wta_hash.hash_into(hasher.room_for_codes(len(weight)), weight, hasher)
    if hasher.dtype == torch.uint8:
        return wta_select.select_by_lookup(x, hasher, codes, terms, choice)
    tables = wta_hash.fill_tables(hasher.room_for_tables(len(weight)), codes)
    return wta_select.select_by_votes(x, hasher, codes, tables, choice)


@pytest.mark.usefixtures("_each_instruction_set")
@given(st.data(), st.integers(0, 21), st.integers(1, 500), st.integers(2, 70), thread_counts)
def test_selection_matches_the_reference(data, batch, classes, width, threads):
    hasher, count = data.draw(hashers(width)), data.draw(st.integers(1, classes))
    x, weight = data.draw(rough_matrix(batch, width)), data.draw(rough_matrix(classes, width))
    terms = data.draw(rough_matrix(2, classes))
    forced = data.draw(st.sampled_from([None, torch.randint(-1, classes, (batch, 2))]))
    order = (*class_order(count, classes), data.draw(st.integers(0, classes - 1)))
    arguments = (x, weight, hasher, terms, Choice(classes, count, forced, order))
    with using_threads(threads):
        active = select(*arguments)
    with using_backend("reference"):
        assert torch.equal(active, select(*arguments))
    assert active.shape == (batch, count)
    assert (active.diff() > 0).all()
    if forced is not None and count >= 2:
        assert ((active[:, None] == forced[..., None]).any(2) | (forced < 0)).all()


@pytest.mark.usefixtures("_each_instruction_set")
def test_scores_past_sixteen_bits_do_not_wrap():
    hasher = wta_hash.lookup_hasher(windows(0, 32, 1500, 16))
    weight = torch.randn(100, 32)
    assert select(
        weight[:3], weight, hasher, torch.ones(2, 100), Choice(100, 1, None, (1, 0, 0))
    ).tolist() == [
        [0],
        [1],
        [2],
    ]


def test_lookup_scores_are_the_sum_of_the_values_at_the_winners():
    hasher = wta_hash.lookup_hasher(torch.tensor([[0, 1], [2, 3], [1, 2]], dtype=torch.int32))
    weight = torch.tensor([[1.0, 0, 0, 1], [0, 2, 1, 0]])  # winners: 0, 3, 1 and 1, 2, 1
    codes = wta_hash.hash_into(hasher.room_for_codes(2), weight, hasher)
    x = torch.tensor([[0.0, 10, 100, 128]])  # its levels are its values, but 127 at the top
    scores = wta_select.lookup_scores_reference(x, hasher, codes, torch.tensor([[1.0, 2], [0, 5]]))
    chance = (0 + 10 + 100 + 127 + 10 + 100) // 2
    assert scores.tolist() == [[0 + 127 + 10 - chance, (10 + 100 + 10 - chance) * 2 + 5]]


def test_windows_of_zeros_cast_no_votes():
    hasher = wta_hash.votes_hasher(torch.tensor([[0, 1], [2, 3]], dtype=torch.int32), 1)
    weight = torch.tensor([[1.0, 0, 1, 0], [0, 1, 0, 1]])
    codes = wta_hash.hash_into(hasher.room_for_codes(2), weight, hasher)
    x = torch.tensor([[0.0, 0, 1, 2]])
    assert wta_select.votes_reference(x, hasher, codes, 2).tolist() == [[0, 1]]
