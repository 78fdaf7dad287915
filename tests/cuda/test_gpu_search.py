"""The search at a language model's size, with its waits, its timing, streams and graphs."""

import warnings

import pytest
import torch

from lit_shift import WTAHashHead
from tests.support import HALF, OpLog, assert_near
from tests.wta.searching import indexed, recall, searches

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def large(dtype=HALF):
    head = WTAHashHead(1024, 128_256, device="cuda", dtype=dtype).eval()
    return head, torch.randn(512, 1024, device="cuda", dtype=dtype)


def waits(call):
    """The times that torch waited for the GPU."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(each.message) for each in caught)


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize("batch", [1, 8, 32])
def test_it_finds_the_dense_layers_classes_and_repeats(dtype, batch):
    head, x = large(dtype)
    indexed(head, x[:64])
    with OpLog() as log:
        first, second = ([head.topk(rows, 10) for rows in x.split(batch)] for _ in range(2))
    assert searches(log) == 2 * len(first) and "aten::addmm" not in log.names
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    logits = (x.double() @ head.weight.double().T + head.bias).to(dtype)
    expected = logits.sort(descending=True, stable=True)
    values, classes = map(torch.cat, zip(*first, strict=True))
    assert recall(classes, expected.indices[:, :10]) >= 0.999
    assert_near(values, logits.gather(1, classes), torch.finfo(dtype).eps + 1e-5)


def test_a_dense_call_never_waits_and_a_search_waits_once():
    head, x = large()
    head.topk(x[:2], 5, exact=True)  # a slow first call would earn a piece of the index
    assert waits(lambda: [head.topk(x[:2], 5) for _ in range(9)]) == 0
    seen = indexed(head, x).topk(x[:2], 5)[1]
    assert waits(lambda: head.topk(x[:2], 5, exclude=seen)) == 1
    x[1] = torch.nan  # which goes to the dense layer
    assert waits(lambda: head.topk(x[:2], 5)) == 1
    assert waits(lambda: head.topk(x[:33], 5)) == 0


def test_calls_alone_build_the_index_and_try_it():
    head, x = large()
    for _ in range(100_000):
        if head.searcher.index:
            break
        head.topk(x[:1], 1)
    with OpLog() as log:
        for _ in range(4):
            head.topk(x[:1], 1)[1].item()
    assert searches(log)


def test_a_captured_call_is_dense_and_follows_the_weight():
    head, x = large()
    x, graph = x[:2].clone(), torch.cuda.CUDAGraph()
    indexed(head, x).topk(x, 3, exact=True)
    with torch.cuda.graph(graph):
        values = head.topk(x, 3)[0]
    head.weight.neg_()
    graph.replay()
    assert_near(values, head(x).topk(3).values, 0.01)


def test_it_follows_a_replayed_step():
    head, x = large()
    rows, graph = torch.arange(5000, 5100, device="cuda"), torch.cuda.CUDAGraph()
    change = x[:1] * torch.rand(100, 1, device="cuda", dtype=HALF)
    with torch.cuda.graph(graph):
        head.weight.index_add_(0, rows, change)
    indexed(head, x)
    graph.replay()
    assert head.topk(x[:1], 1)[1].item() in range(5000, 5100)


def test_a_side_stream_gives_the_same_bits():
    head, x = large()
    expected = indexed(head, x).topk(x[:4], 5)
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(x[:4])
        torch.cuda._sleep(20_000_000)  # work that went to another stream would overtake
        found = head.topk(late.copy_(x[:4]), 5)
    torch.cuda.synchronize()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
