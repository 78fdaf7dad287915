import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_shift import native
from lit_shift.functional.row_grad import Factors
from lit_shift.functional.sparse_adamw import AdamWOptions, AdamWState, sparse_adamw
from tests.support import HALF, assert_near, thread_counts, using_threads

OPTIONS = [
    AdamWOptions(0.1, 0.9, 0.999, 1e-3, 0.1),
    AdamWOptions(0.5, 0, 0, 0.1, 0),
    AdamWOptions(1, 0.5, 0.9, 1e-2, 1.5),
]


@pytest.mark.usefixtures("_each_instruction_set")
@given(st.data(), st.integers(1, 70), st.integers(1, 40), st.integers(1, 150), thread_counts)
def test_the_update_from_factors_matches_the_reference(data, batch, classes, width, threads):
    count, options = data.draw(st.integers(1, 5)), data.draw(st.sampled_from(OPTIONS))
    step = data.draw(st.sampled_from([1, 2, 7, 5000]))
    grad = torch.randn(batch, count) * (torch.rand(batch, count) < 0.7)
    factors = Factors(grad, torch.randn(batch, width), torch.randint(classes, (batch, count)))
    dtype = native.compute_dtype(grad, data.draw(st.sampled_from([torch.float32, HALF])))
    start = torch.randn(3, classes, width).to(dtype)
    start[2] = start[2].abs()
    last = torch.randint(step, (classes,)).float()
    start[1:, last == 0] = 0
    results = []
    for gradient in (factors, factors.dense(start[0].float())):
        state, dirty = start.clone(), torch.zeros(classes, dtype=torch.bool)
        adamw_state = AdamWState(state[1], state[2], torch.tensor(float(step)), last.clone())
        with using_threads(threads):
            sparse_adamw(gradient, options, state[0], adamw_state, dirty)
        results.append((state, adamw_state.last_steps, dirty))
    (state, last_steps, dirty), expected = results
    for actual, wanted in zip(state, expected[0], strict=True):
        assert_near(actual, wanted, 1e-4 if dtype == torch.float32 else 1e-2)
    assert torch.equal(last_steps, expected[1]) and torch.equal(dirty, expected[2])
    assert torch.equal(state[:, ~dirty], start[:, ~dirty])
