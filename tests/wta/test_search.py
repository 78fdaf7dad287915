"""`topk`: its recall on hard heads, the weights that it follows, and what it may cost."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lit_shift import CosineHashHead, HashedSGD, WTAHashHead
from tests.support import OpLog, assert_near, examples
from tests.wta.searching import CLASSES, HARD, Clock, Queue, indexed, recall, searches, trained

pytestmark = pytest.mark.cpu_kernels


@pytest.mark.slow
@examples(40)
@given(
    st.lists(st.sampled_from(sorted(HARD)), max_size=3, unique=True),
    st.sampled_from([(64, 16_384), (130, 8100), (300, 4200)]),
    st.booleans(),
    st.integers(0, 999),
)
@torch.no_grad()
def test_the_recall_on_hard_heads(edits, shape, foreseen, seed):
    """Of equal logits any will do. The index may have been made for other features."""
    torch.manual_seed(seed)
    head, x = WTAHashHead(*shape, seed=seed).eval(), torch.randn(160, shape[0])
    other = x[:3].clone()
    for name in sorted(edits, key=list(HARD).index):
        HARD[name](head.weight, head.bias, x)
    indexed(head, x[128:] if foreseen else other)
    x, logits = x[:128], head(x[:128])
    rounding = 1e-5 * (x.abs() @ head.weight.abs().T).amax(1, keepdim=True)
    for k in (1, 10, 100):
        with OpLog() as log:
            values, classes = head.topk(x, k)
        assert searches(log) or 64 * k > shape[1]
        assert classes.sort().values.diff().all() and (values.diff() <= 0).all()
        assert ((values - logits.gather(1, classes)).abs() <= rounding + 1e-6 * values.abs()).all()
        assert (values >= logits.topk(k).values[:, -1:] - rounding).float().mean() >= 0.999


@pytest.mark.parametrize("edit", ["huge features", "huge columns", "mean features", "mean row"])
@torch.no_grad()
def test_what_dominates_a_head_leaves_few_classes_to_compute(edit):
    head, x = WTAHashHead(256, 8192), torch.randn(128, 256)
    HARD[edit](head.weight, head.bias, x)
    index = indexed(head, x[64:]).searcher.index
    assert index.bounded(head.layer, x[:64], 1, 1.0, 8192).computed.float().mean() < 0.04 * 8192


class RoundedProducts(TorchDispatchMode):
    """As a processor with bfloat16 instructions takes them under the precision `medium`."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "bmm", "mv") and args[0].dtype == torch.float32:
            args = [factor.bfloat16().float() for factor in args]
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("is_seen", [False, True])
@torch.no_grad()
def test_the_recall_of_an_index_that_was_built_under_a_lower_precision(is_seen):
    """The rows are huge in one direction, which the features have or lack."""
    head, x = WTAHashHead(64, 16_384), torch.randn(64) + torch.randn(32, 64) / 1000
    direction = nn.functional.normalize(x[:1] if is_seen else torch.randn(1, 64))
    x = x if is_seen else x - x @ direction.T * direction
    sizes = torch.randn(16_384, 1)
    head.weight.add_((300 * sizes.sign() if is_seen else 1000 * sizes) * direction)
    best = (x.double() @ head.weight.double().T + head.bias).topk(10).indices
    setting = torch.backends.mkldnn.matmul
    before, setting.fp32_precision = setting.fp32_precision, "bf16"
    try:
        with RoundedProducts():
            index = indexed(head, x).searcher.index
    finally:
        setting.fp32_precision = before
    assert recall(index.bounded(head.layer, x, 10, 1.0, 16_384).classes, best) > 0.99


@pytest.mark.parametrize("shape", [(64, 16_384), (256, 4096), (1001, 4096)])
def test_the_index_takes_under_a_tenth_of_the_weight(shape):
    head = indexed(WTAHashHead(*shape), torch.randn(4, shape[0]))
    assert head.searcher.index.nbytes < head.weight.nbytes / 10


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "autocast", "cosine", "many rows"])
def test_values_and_gradients_are_the_dense_layers(kind):
    head, x = trained(4200 if kind == "many rows" else 5)
    if kind == "cosine":
        head = CosineHashHead.from_linear(head)
    elif kind == "bfloat16":
        head, x = head.bfloat16(), x.bfloat16()
    indexed(head, x.requires_grad_())
    with torch.autocast("cpu", enabled=kind == "autocast"), OpLog() as log:
        values, classes = head.topk(x, 3)
        expected = head(x).gather(1, classes)
    assert searches(log) and values.dtype == expected.dtype
    tolerance = 0.02 if values.dtype == torch.bfloat16 else 1e-5
    assert_near(values, head(x).topk(3).values, tolerance)
    grads = (torch.autograd.grad(each.sum(), (x, head.weight)) for each in (values, expected))
    for found, wanted in zip(*grads, strict=True):
        assert_near(found, wanted, tolerance)


@pytest.mark.parametrize("odd", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", ["weight", "bias", "features"])
@torch.no_grad()
def test_what_is_not_finite_shows_as_in_the_dense_layer(where, odd):
    head, x = trained(4)
    {"weight": head.weight[1234], "bias": head.bias, "features": x[0]}[where][3] = odd
    found = indexed(head, x).topk(x, 2)[0]
    torch.testing.assert_close(found, head(x).topk(2).values, equal_nan=True)


@torch.no_grad()
def test_restrictions_and_their_padding():
    head, x = trained(200)
    logits, seen = indexed(head, x)(x), head(x).topk(3).indices
    mask, in_stock = (
        torch.zeros_like(logits).bool().scatter_(1, seen, True),
        torch.rand(CLASSES) < 0.5,
    )
    padded = nn.functional.pad(seen, (0, 300), value=-100)
    best = logits.masked_fill(mask | ~in_stock, -torch.inf).topk(10).indices
    for exclude, allow in ((seen, in_stock), (padded, in_stock.nonzero()[:, 0]), (mask, in_stock)):
        with OpLog() as log:
            assert recall(head.topk(x, 10, exclude, allow)[1], best) > 0.999
        assert searches(log) == 1
    values, classes = head.topk(x[:2], 4, exclude=torch.arange(2, CLASSES))
    assert values[:, 2:].isneginf().all() and classes.sort().values.tolist() == [[-1, -1, 0, 1]] * 2


def hashed_step(head, x):
    head.train().loss(100 * x, torch.arange(1001, 1011)).backward()
    HashedSGD(head, 1.0).step()


def fused_step_on_few_rows(head, x):
    head.weight.grad = torch.zeros_like(head.weight).index_copy_(0, torch.arange(1001, 1011), -x)
    torch.optim.SGD([head.weight], 1.0, fused=True).step()


CHANGES = {
    "through data": lambda head, x: head.weight.data[1001:1011].copy_(x),
    "new data": lambda head, x: setattr(
        head.weight, "data", head.weight.detach().index_copy(0, torch.arange(1001, 1011), x)
    ),
    "in place": lambda head, x: head.weight.detach()[1001:1011].copy_(x),
    "the bias": lambda head, x: head.bias.data[1001:1011].fill_(100),
    "all through numpy": lambda head, x: head.weight.detach().numpy().__imul__(-1),
    "load_state_dict": lambda head, x: head.load_state_dict(trained()[0].state_dict()),
    "a new parameter": lambda head, x: setattr(head, "weight", trained()[0].weight),
    "a fused step": fused_step_on_few_rows,
    "a hashed step": hashed_step,
    "new classes": lambda head, x: head.add_classes(x),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_follows_the_weights(change):
    head, x = trained(10)
    twin = indexed(WTAHashHead.from_linear(head), x)
    before = indexed(head, x).topk(x, 1)[1]
    CHANGES[change](head, x)
    best = head.eval()(x).argmax(1, keepdim=True)
    assert (best != before).all() and torch.equal(head.topk(x, 1)[1], best)
    if change == "through data":  # watching it anew must not hide that from a head that shares it
        indexed(head, x)
        assert torch.equal(twin.topk(x, 1)[1], best)


def test_a_write_to_one_row_behind_torch_shows_within_a_turn_of_the_slices():
    head, x = trained(1)
    indexed(head, x).weight.detach().numpy()[77] = x[0]
    assert [head.topk(x, 1)[1].item() for _ in range(CLASSES // 64)][-1] == 77


def test_a_watched_weight_is_an_ordinary_parameter_and_is_let_go_when_it_is_cast():
    head, x = trained(2)
    expected = indexed(head, x)(x)
    assert_near(torch.compile(head, backend="aot_eager", fullgraph=True)(x), expected)
    assert type(head.weight) is nn.Parameter and torch.equal(nn.Parameter(head.weight), head.weight)
    for other in (pickle.loads(pickle.dumps(head)), copy.deepcopy(head)):
        assert torch.equal(other(x), expected)
    assert not indexed(head, x).half().searcher.watch.slices


def test_a_weight_without_a_version_is_not_searched():
    with torch.inference_mode():
        head, x = trained(1)
        indexed(head, x).weight[777] = x[0]
        assert head.topk(x, 1)[1] == 777


@pytest.mark.parametrize(
    ("search", "least_share"), [(0.001, 0.5), (0.02, 0)], ids=["wins", "loses"]
)
def test_no_run_of_calls_takes_a_tenth_longer_than_dense(search, least_share, monkeypatch):
    head, x = trained(1)
    clock = Clock(monkeypatch, dense=0.01, search=search, piece=0.015)
    for calls in range(1, 501):
        head.topk(x, 1)
        assert clock.now < 1.1 * 0.01 * calls
    assert clock.counts["search"] > least_share * 500 and clock.counts["piece"] == 4


def test_a_loop_that_changes_the_weight_builds_nothing(monkeypatch):
    head, x = trained(1)
    clock = Clock(monkeypatch, dense=0.01, search=0.001, piece=0.015)
    for _ in range(100):
        head.weight.detach()[0] += 1
        head.topk(x, 1)
    assert clock.counts == {"dense": 100, "search": 0, "piece": 0}


@pytest.mark.parametrize("how", ["exact", "exact_inference", "deterministic"])
def test_it_is_exact_where_that_is_asked_for(how):
    head, x = trained(2, exact_inference=how == "exact_inference")
    indexed(head, x)
    torch.use_deterministic_algorithms(how == "deterministic")
    try:
        with OpLog() as log:
            head.topk(x, 1, exact=how == "exact")
    finally:
        torch.use_deterministic_algorithms(False)
    assert not searches(log)


def test_threads_call_it_while_it_builds(monkeypatch):
    head, x = trained(200)
    clock = Clock(monkeypatch, dense=0.01, search=0.001, piece=0.002)
    with ThreadPoolExecutor(4) as pool:
        while clock.counts["search"] < 50 and clock.counts["dense"] < 20_000:
            found = torch.cat([*pool.map(lambda row: head.topk(row, 1)[1], x)])
            assert torch.equal(found, head(x).argmax(1))
    assert clock.counts["search"] >= 50 and clock.counts["piece"] == 4


@pytest.mark.parametrize(("search", "wins"), [(0.002, True), (0.02, False)])
def test_a_gpus_calls_are_timed_by_their_own_work(search, wins, monkeypatch):
    """By the host's clock a dense call is free, and a search pays for all that is queued."""
    head, x = trained(1)
    queue = Queue(monkeypatch, dense=0.01, search=search)
    for calls in range(1, 501):
        queue.launch(0.05)  # the rest of the model
        head.topk(x, 1)
        queue.host = max(queue.host, queue.device - 0.1)  # a full queue holds the host back
        assert queue.device < (0.05 + 1.1 * 0.01) * calls
        assert head.searcher.watch or not queue.counts["waits"]
    assert queue.counts["search"] > 250 if wins else 0 < queue.counts["search"] < 25
    assert queue.counts["waits"] - queue.counts["search"] < 20


def test_a_gpu_searches_only_small_batches_of_large_layers():
    declines = WTAHashHead(8, 8).searcher.declines
    large, small = (torch.empty(classes, 768, device="meta") for classes in (50_257, 30_000))
    assert [declines(large, rows) for rows in (1, 32, 33)] == [False, False, True]
    assert declines(small, 1) and declines(small, 32)
