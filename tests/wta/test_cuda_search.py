"""`topk` on the CUDA kernels. tests/cuda/test_gpu_search.py has what needs a real GPU."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_shift import CosineHashHead, WTAHashHead
from lit_shift.wta.search import index
from tests.support import OpLog, assert_near
from tests.wta.searching import CLASSES, HARD, indexed, searches, trained

pytestmark = pytest.mark.gpu_kernels


@settings(max_examples=8)
@given(
    st.lists(st.sampled_from(sorted(HARD)), min_size=1, max_size=3, unique=True),
    st.sampled_from([1, 10, 100]),
    st.integers(0, 999),
)
@torch.no_grad()
def test_the_recall_on_hard_heads(edits, k, seed):
    torch.manual_seed(seed)
    head, x = WTAHashHead(250, 4200, seed=seed).eval(), torch.randn(36, 250)
    for name in sorted(edits, key=list(HARD).index):
        HARD[name](head.weight, head.bias, x)
    indexed(head, x[4:])
    x, logits = x[:4], head(x[:4])
    rounding = 1e-5 * (x.abs() @ head.weight.abs().T).amax(1, keepdim=True)
    with OpLog() as log:
        values, classes = head.topk(x, k)
    assert searches(log) and classes.sort().values.diff().all()
    assert ((values - logits.gather(1, classes)).abs() <= rounding + 1e-6 * values.abs()).all()
    assert (values >= logits.topk(k).values[:, -1:] - rounding).all()


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16, torch.float16, "cosine"])
def test_restricted_values_and_gradients_are_the_dense_layers(kind):
    head, x = trained(3)
    head, x = (
        (CosineHashHead.from_linear(head), x) if kind == "cosine" else (head.to(kind), x.to(kind))
    )
    logits = indexed(head, x.requires_grad_())(x)
    seen, in_stock = logits.topk(2).indices, torch.rand(CLASSES) < 0.5
    with OpLog() as log:
        values, classes = head.topk(x, 3, seen, in_stock)
    assert searches(log) == 1 and "aten::addmm" not in log.names and values.dtype == x.dtype
    logits, tolerance = logits.scatter(1, seen, -torch.inf), 4 * torch.finfo(x.dtype).eps + 1e-5
    assert_near(values, logits.masked_fill(~in_stock, -torch.inf).topk(3).values, tolerance)
    expected = logits.gather(1, classes)
    grads = (torch.autograd.grad(each.sum(), (x, head.weight)) for each in (values, expected))
    for found, wanted in zip(*grads, strict=True):
        assert_near(found, wanted, tolerance)


@torch.no_grad()
def test_the_dense_layer_takes_the_samples_that_give_up():
    head, x = trained(4)
    indexed(head, x)
    x[1, 5] = x[3, 0] = torch.nan
    torch.testing.assert_close(head.topk(x, 2)[0], head(x).topk(2).values, equal_nan=True)


@torch.no_grad()
def test_a_step_on_few_rows_behind_torch_shows_at_once():
    """As that of a replayed graph is. It changes one class in fifty."""
    head, x = trained(2)
    behind, rows = head.weight.data, torch.randperm(CLASSES)[: CLASSES // 50]
    indexed(head, x)
    behind[rows] += x[0] * torch.rand(len(rows), 1)
    assert torch.equal(head.topk(x, 1)[1][:, 0], head(x).argmax(1))
    head.topk(x, 1)
    assert head.searcher.index is None


def test_without_memory_for_an_index_it_stays_dense(monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(index, "encode", refuse)
    head, x = trained(2)
    assert torch.equal(indexed(head, x).topk(x, 1)[1][:, 0], head(x).argmax(1))
    assert head.searcher.index is None and head.searcher.builder is None
