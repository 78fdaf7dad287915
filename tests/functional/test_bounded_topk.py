"""The kernel against the classes that its reference's bounds let through."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from lit_shift.functional import bounded_topk as bounded
from tests.support import KERNELS, assert_near, thread_counts, using_threads

HALVES = [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.gpu_kernels)]
# The emulator takes long over many samples.
MOST_SAMPLES = 9 if KERNELS == "emulated" else 40


def coded(weight):
    """Under a rotation, which serves rows and queries alike."""
    blocks = -(-weight.size(1) // 24)
    sizes = (blocks, 24, 24), (blocks, blocks)
    turn = bounded.Turn(*(torch.linalg.qr(torch.randn(size)).Q.contiguous() for size in sizes))
    centre, mean = weight.mean(0), turn(torch.randn(1, weight.size(1)))[0]
    return bounded.RowCodes(*bounded.encode(turn(weight - centre), mean), centre, mean), turn


@pytest.mark.usefixtures("_each_instruction_set")
@given(
    st.data(),
    st.sampled_from([4, 5, 31, 64, 130, 1100]),
    st.integers(1, MOST_SAMPLES),
    thread_counts,
)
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
    surely, maybe = (((bounds + s >= found.values[:, -1:]) & ~out).sum(1) for s in (-slack, slack))
    assert (surely <= found.computed).all() and (found.computed <= (~out).sum(1)).all()
    if KERNELS == "cpu":  # each round takes the highest bounds, at most four times the last one's
        assert (found.computed <= 5 * maybe + 2 * k + 6).all()


def test_it_computes_little_more_than_the_bounds_force_it_to():
    """The likely classes lie side by side, as in a vocabulary. A GPU takes the batch in pieces."""
    weight, x, bias = torch.randn(2000, 72), torch.randn(35, 72), torch.zeros(2000)
    bias[:100], (rows, turn) = 20, coded(weight)
    logits = F.linear(x, weight, bias)
    permitted, excluded = torch.rand(35, 2000) < 0.9, logits.topk(3).indices
    found = bounded.bounded_topk(
        x, turn, (weight, bias, False), rows, 5, 4, 999, permitted, excluded
    )
    out = ~permitted.scatter(1, excluded, False)
    values, classes = logits.masked_fill(out, -torch.inf).topk(5)
    bounds = bounded.bounds_reference(turn(x), rows, 2000, 4) + (x @ rows.centre)[:, None] + bias
    forced = ((bounds >= values[:, -1:]) & ~out).sum()
    assert torch.equal(found.classes, classes) and forced <= found.computed.sum() < 1.3 * forced


@pytest.mark.parametrize("k", [7, 1030])
def test_among_equal_logits_the_first_classes_win(k):
    weight, x = torch.randint(-1, 2, (1200, 16)).float(), torch.randint(-2, 3, (2, 16)).float()
    rows, turn = coded(weight)
    found = bounded.bounded_topk(x, turn, (weight, None, False), rows, k, 6.0, 1200)
    values, classes = (x @ weight.T).sort(descending=True, stable=True)
    assert (values[:, k - 1] == values[:, k]).any()
    assert torch.equal(found.values, values[:, :k]) and torch.equal(found.classes, classes[:, :k])


@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize(("width", "unit"), [(64, False), (83, False), (64, True), (83, True)])
@pytest.mark.parametrize("dtype", HALVES)
def test_16_bit_rows_rank_as_their_rounded_logits_do(dtype, width, unit):
    """The bias is so large that rounding lifts some logits above their bounds, and into ties."""
    weight, x = torch.randn(1000, width).to(dtype), torch.randn(MOST_SAMPLES, width)
    used = F.normalize(weight.float()) if unit else weight.float()
    rows, turn = coded(used)
    bias = torch.full((1000,), 0.0 if unit else 48 / torch.finfo(dtype).eps)
    found = bounded.bounded_topk(x, turn, (weight, bias, unit), rows, 5, 5.0, 1000)
    logits = (x.double() @ used.double().T + bias).to(dtype)
    values, classes = logits.sort(descending=True, stable=True)
    assert unit or (values[:, 4] == values[:, 5]).any()
    assert (found.classes == classes[:, :5]).float().mean() > 0.97
    assert_near(found.values, values[:, :5], torch.finfo(dtype).eps)


def test_the_errors_have_the_deviation_that_the_bounds_assume():
    weight, x = torch.randn(2000, 256), torch.randn(50, 256)
    rows, turn = coded(weight)
    estimates, one_more = (bounded.bounds_reference(turn(x), rows, 2000, n) for n in (0, 1))
    exact = x @ (weight - rows.centre).T
    errors = (estimates - exact) / (one_more - estimates)
    assert 0.95 < errors.std() < 1 and errors[exact > 2 * exact.std()].mean().abs() < 0.07


@pytest.mark.parametrize("odd", ["query", "infinite query", "bias", "limit"])
def test_it_gives_up_on_nan_and_beyond_its_limit(odd):
    weight, x, bias = torch.randn(3000, 64), torch.randn(2, 64), torch.zeros(3000)
    if odd != "limit":
        (bias if odd == "bias" else x[0])[7] = torch.inf if "infinite" in odd else torch.nan
    limit, (rows, turn) = 20 if odd == "limit" else 1500, coded(weight)
    found = bounded.bounded_topk(x, turn, (weight, bias, False), rows, 5, 4.0, limit)
    assert (found.computed < 0).tolist() == [True, "query" not in odd]
