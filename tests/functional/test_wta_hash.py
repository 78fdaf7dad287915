import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_shift.functional import wta_hash
from lit_shift.functional.wta_hash import hash_into, hash_reference, unpack
from tests.support import (
    hashers,
    rough_matrix,
    thread_counts,
    using_backend,
    using_threads,
    windows,
)


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_the_papers_worked_example(backend):
    """The paper counts from 1. Its winners are places 1 and 0, the first one the lowest digit."""
    x = torch.tensor([[0.2, 0.9, 0.4, 0.5, 0.1]])
    windows = torch.tensor([[3, 2, 4, 5], [4, 1, 5, 3]], dtype=torch.int32) - 1
    with using_backend(backend):
        for sections, expected in ((1, [1, 0]), (2, [1 + 4 * 0])):
            hasher = wta_hash.votes_hasher(windows, sections)
            assert unpack(hash_into(hasher.allocate_codes(1), x, hasher), 1).tolist() == [expected]


def test_the_first_maximum_wins_nan_never_does_and_flat_windows_abstain():
    nan = float("nan")
    x = torch.tensor([[1, 5, 5], [nan, 1, 2], [0, 0, 0], [nan, nan, nan]])
    hasher = wta_hash.votes_hasher(torch.tensor([[0, 1, 2]], dtype=torch.int32), 1)
    assert hash_reference(x, hasher)[:, 0].tolist() == [1, 2, 0, 0]
    assert hash_reference(x, hasher, abstain=True)[:, 0].tolist() == [1, 2, -1, -1]


@pytest.mark.usefixtures("_each_instruction_set")
@given(st.data(), st.integers(0, 150), st.integers(2, 70), st.booleans(), thread_counts)
def test_hashing_matches_the_reference(data, count, width, centred, threads):
    hasher, rows = data.draw(hashers(width)), data.draw(rough_matrix(count, width))
    centre = torch.randn(width).round() if centred else None
    abstain = hasher.dtype == torch.int16 and data.draw(st.booleans())
    codes, rms = hasher.allocate_codes(count), torch.empty(count)
    with using_threads(threads):
        hash_into(codes, rows, hasher, centre, abstain=abstain, rms=rms)
    expected = wta_hash.rms_reference(rows, centre)
    torch.testing.assert_close(rms, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(unpack(codes, count), hash_reference(rows, hasher, centre, abstain))


@pytest.mark.parametrize("width", [515, 3000, 20_001])
def test_hashing_rows_of_which_few_or_none_fit_a_gpus_shared_memory(width):
    hasher = wta_hash.lookup_hasher(windows(0, width, 21, 16))
    rows, centre, rms = torch.randn(37, width), torch.randn(width), torch.empty(37)
    codes = hash_into(hasher.allocate_codes(37), rows, hasher, centre, rms=rms)
    assert torch.equal(unpack(codes, 37), hash_reference(rows, hasher, centre))
    assert torch.equal(rms, wta_hash.rms_reference(rows, centre))


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@given(st.data(), st.integers(1, 200))
def test_rehashing_changes_the_dirty_rows_alone(backend, dtype, monkeypatch, data, count):
    monkeypatch.setattr(wta_hash, "CHUNK_ELEMENTS", 64)
    hasher, dirty = data.draw(hashers(19)), torch.rand(count) < 0.3
    old, new = torch.randn(2, count, 19).to(dtype)
    with using_backend(backend):
        codes = hash_into(hasher.allocate_codes(count), old, hasher)
        hash_into(codes, new, hasher, dirty=dirty)
    expected = hash_reference(torch.where(dirty[:, None], new, old).float(), hasher)
    assert torch.equal(unpack(codes, count), expected)


@given(st.integers(1, 200), st.integers(1, 9), st.integers(1, 70))
def test_tables_match_the_reference_and_lose_no_class(classes, hashes, buckets):
    keys = torch.randint(buckets, (classes, hashes), dtype=torch.int16)
    keys[:, 0] = 0
    empty = wta_hash.votes_hasher(torch.zeros(hashes, buckets).int(), 1).allocate_tables(classes)
    tables = wta_hash.fill_tables(empty, wta_hash.pack(keys))
    expected = wta_hash.tables_reference(wta_hash.pack(keys), classes, buckets)
    assert torch.equal(tables.starts, expected.starts)
    assert torch.equal(
        keys.T.gather(1, tables.members.long()), keys.T.gather(1, expected.members.long())
    )
    assert tables.members.sort().values.tolist() == [list(range(classes))] * hashes
