"""The kernel against the classes that its reference's bounds let through."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from lit_shift.functional import bounded_topk as bounded
from tests.support import assert_near, thread_counts, using_threads

pytestmark = pytest.mark.cpu_kernels


def coded(weight):
    """Under a rotation, which serves rows and queries alike."""
    blocks = -(-weight.size(1) // 24)
    sizes = (blocks, 24, 24), (blocks, blocks)
    turn = bounded.Turn(*(torch.linalg.qr(torch.randn(size)).Q.contiguous() for size in sizes))
    centre, mean = weight.mean(0), turn(torch.randn(1, weight.size(1)))[0]
    return bounded.RowCodes(*bounded.encode(turn(weight - centre), mean), centre, mean), turn


@pytest.mark.usefixtures("_each_instruction_set")
@given(st.data(), st.sampled_from([4, 5, 31, 64, 130, 1100]), st.integers(1, 40), thread_counts)
def test_it_finds_the_classes_whose_bounds_hold(data, width, batch, threads):
    """With narrow margins the bounds often fail, so that a wrong bound shows in the result."""
    torch.manual_seed(data.draw(st.integers(0, 99)))
    classes = data.draw(st.sampled_from([2, 63, 64, 700, 3000]))
    k = data.draw(st.integers(1, min(classes, 30)))
    deviations = data.draw(st.sampled_from([0.0, 1.0, 6.0]))
    weight = torch.randn(classes, width) * torch.randn(classes, 1).div(2).exp() + 1
    x, bias = torch.randn(batch, width), torch.randn(classes) if batch % 2 else None
    permitted = data.draw(st.sampled_from([None, 1, batch]))
    permitted = permitted and torch.rand(permitted, classes) < 0.7
    excluded = data.draw(st.sampled_from([None, 1, batch]))
    excluded = excluded and torch.randint(-1, classes, (excluded, 9))
    rows, turn = coded(weight)
    turned, layer = turn(x), (weight, bias, False)
    with using_threads(threads):
        found = bounded.bounded_topk(
            x, turn, layer, rows, k, deviations, classes, permitted, excluded
        )

    out = torch.zeros(batch, classes + 1, dtype=torch.bool)
    if excluded is not None:
        out.scatter_(1, excluded.expand(batch, -1) % (classes + 1), True)
    out = out[:, :-1] if permitted is None else out[:, :-1] | ~permitted
    logits = F.linear(x, weight, bias).masked_fill(out, -torch.inf)
    bounds = bounded.bounds_reference(turned, rows, classes, deviations)
    bounds += (x @ rows.centre)[:, None] + (0 if bias is None else bias)
    slack, is_found = 0.3, found.classes >= 0  # a table's level may round otherwise
    assert torch.equal(is_found.sum(1), (~out).sum(1).clamp(max=k))
    assert_near(found.values[is_found], logits.gather(1, found.classes.clamp(min=0))[is_found])
    assert (found.values >= logits.minimum(bounds - slack).topk(k).values - 1e-3).all()
    # Each round takes the highest bounds, and at most four times as many as the one before.
    reaching = ((bounds + slack >= found.values[:, -1:]) & ~out).sum(1)
    assert (found.computed <= 5 * reaching + 2 * k + 6).all() and (found.computed >= 0).all()


@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize("width", [64, 83])
@pytest.mark.parametrize("unit", [False, True])
def test_bfloat16_rows_rank_as_their_rounded_logits_do(width, unit):
    weight, x = torch.randn(3000, width).bfloat16(), torch.randn(200, width)
    used = F.normalize(weight.float()) if unit else weight.float()
    rows, turn = coded(used)
    found = bounded.bounded_topk(x, turn, (weight, None, unit), rows, 5, 5.0, 3000)
    values, classes = (x.double() @ used.double().T).bfloat16().sort(descending=True, stable=True)
    assert (values[:, :5].diff() == 0).any()
    assert (found.classes == classes[:, :5]).float().mean() > 0.995
    assert_near(found.values, values[:, :5], 2**-7)


def test_the_errors_have_the_deviation_that_the_bounds_assume():
    weight, x = torch.randn(2000, 256), torch.randn(50, 256)
    rows, turn = coded(weight)
    estimates, one_more = (bounded.bounds_reference(turn(x), rows, 2000, n) for n in (0, 1))
    exact = x @ (weight - rows.centre).T
    errors = (estimates - exact) / (one_more - estimates)
    assert 0.95 < errors.std() < 1 and errors[exact > 2 * exact.std()].mean().abs() < 0.07


@pytest.mark.parametrize("odd", ["query", "bias", "limit"])
def test_it_gives_up_on_nan_and_beyond_its_limit(odd):
    weight, x, bias = torch.randn(3000, 64), torch.randn(2, 64), torch.zeros(3000)
    if odd != "limit":
        (x[0] if odd == "query" else bias)[7] = torch.nan
    limit, (rows, turn) = 20 if odd == "limit" else 1500, coded(weight)
    found = bounded.bounded_topk(x, turn, (weight, bias, False), rows, 5, 4.0, limit)
    assert (found.computed < 0).tolist() == [True, odd != "query"]
