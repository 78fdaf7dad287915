"""What only a real GPU can show of `optimize_for_inference`: streams, graphs and memory."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch

from lit_shift import optimize_for_inference, swap_head
from lit_shift.compiler.cuda import MAX_GRAPHS
from tests.samples import TINY
from tests.support import OpLog, assert_near, needs_sm_80, scramble_norms, using_backend

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

LONG = 100_000_000  # cycles, in which the host gets far ahead
TF32 = 3e-3


def create(name="addressnet_20", **options):
    return scramble_norms(timm.create_model(name, **options)).cuda().eval()


def images(*shape):
    return torch.randn(*shape, device="cuda")


def exact(model, x):
    with torch.no_grad():
        return copy.deepcopy(model).double()(x.double())


def spoil_free_memory():
    """Takes what the current stream's pool would hand out next, and fills it with NaN."""
    return [torch.full((1 << n,), torch.nan, device="cuda") for n in range(7, 20) for _ in range(8)]


def test_any_stream_gives_the_same_bits():
    model, streams = create(**TINY), [torch.cuda.Stream() for _ in range(3)]
    fast, inputs = optimize_for_inference(model), [images(2, 3, 4 + n, 9) for n in range(10)]
    expected, results = [fast(x) for x in inputs], []
    torch.cuda.synchronize()
    for x in inputs:
        for stream in streams * 3:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(LONG // 100)  # work that went to another stream would overtake
                results.append(fast(x.clone()))
    torch.cuda.synchronize()
    assert torch.equal(torch.stack(results), torch.stack(expected).repeat_interleave(9, 0))
    assert_near(expected[-1], exact(model, inputs[-1]), TF32)
    assert len(fast.replays) == MAX_GRAPHS and all(own.graph for own in fast.replays.values())


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=needs_sm_80)]
)
@pytest.mark.parametrize("batch", [1, 5])
def test_overlapping_kernels_never_see_an_earlier_calls_maps(dtype, batch):
    model, inputs = create("enhanced_addressnet_a"), images(2, batch, 3, 224, 224)
    fast = optimize_for_inference(model, dtype=dtype)
    results = torch.stack([fast(x) for _ in range(100) for x in inputs]).unflatten(0, (-1, 2))
    assert torch.equal(results, results[:1].expand_as(results))
    for result, x in zip(results[0], inputs, strict=True):
        assert_near(result, exact(model, x), 0.03 if dtype == torch.bfloat16 else 5e-3)


def test_no_call_waits_for_the_gpu():
    fast, x = optimize_for_inference(create(**TINY)), images(1, 3, 8, 8)
    fast(x), fast(x), torch.cuda.synchronize()  # loading a kernel may wait
    torch.cuda._sleep(20 * LONG)
    asleep = torch.cuda.current_stream().record_event()
    for width in range(1, 4):
        for _ in range(3):
            fast(x[..., :width])
    assert not asleep.query()


def test_graphs_may_be_evicted_while_their_replays_are_queued():
    fast = optimize_for_inference(create(**TINY))
    inputs = [images(1, 3, 4 + n, 9) for n in range(2 * MAX_GRAPHS)]
    expected, results, spoiled = [fast(x) for x in inputs], [], []
    torch.cuda._sleep(5 * LONG)
    for x in inputs:
        results.append([fast(x) for _ in range(3)][-1])
        spoiled.append(spoil_free_memory())
    assert torch.equal(torch.stack(results), torch.stack(expected))


def test_it_may_be_dropped_while_another_stream_runs_it():
    fast, x = optimize_for_inference(create(**TINY)), images(1, 3, 8, 8)
    expected = fast(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10 * LONG)
        results = [fast(x) for _ in range(3)]
    del fast
    gc.collect()
    spoil_free_memory()
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected) for result in results)


@pytest.mark.parametrize("head", [{}, {"global_pool": "catavgmax"}])
def test_a_callers_graph_owns_its_memory(head):
    fast, x = optimize_for_inference(create(**TINY, **head)), images(2, 3, 9, 9)
    expected, graph = [fast(x), fast(-x)], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = fast(x)
    for width in range(1, 2 * MAX_GRAPHS):
        fast(images(1, 3, 4, width)), fast(images(1, 3, 4, width))
    torch.cuda.empty_cache()
    spoiled = spoil_free_memory()
    for right in expected:
        graph.replay()
        assert_near(out, right)
        x.neg_()
    assert all(tensor.isnan().all() for tensor in spoiled)


def test_it_may_be_dropped_during_a_callers_capture():
    fast, x = optimize_for_inference(create(**TINY)), images(1, 3, 8, 8)
    fast(x), fast(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        del fast
        gc.collect()
        out = x + 1
    graph.replay()
    assert torch.equal(out, x + 1)


@pytest.mark.parametrize("hashed", [False, True])
def test_threads_share_it_on_one_stream_and_on_their_own(hashed):
    model = create(**TINY, num_classes=500)
    if hashed:
        swap_head(model, num_active=8, exact_eval=False)
    fast, inputs = optimize_for_inference(model), [images(1, 3, 8 + n, 8) for n in range(3)]
    streams = [torch.cuda.default_stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()

    def call(n):
        with torch.cuda.stream(streams[n % 2]):
            torch.rand(1, device="cuda")  # which torch forbids while it captures
            return fast(inputs[n % 3])

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call, range(120)))
    torch.cuda.synchronize()
    assert torch.equal(torch.stack(results), torch.stack([fast(x) for x in inputs] * 40))


@pytest.mark.parametrize(
    "name", ["addressnet_20", "addressnet_32_shuffle", "address_mobilenet_025"]
)
def test_plain_pytorch_can_be_captured(name):
    model, x = create(name), images(2, 3, 12, 12)
    with using_backend("reference"), OpLog() as log:
        fast = optimize_for_inference(model)
        expected = fast(-x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = fast(x)
    x.neg_()
    graph.replay()
    assert_near(out, expected, TF32)
    assert not any("lit_shift" in name for name in log.names)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_a_gpu_that_is_not_the_current_one():
    model, x = create(**TINY).to("cuda:1"), images(1, 3, 8, 8).to("cuda:1")
    fast = optimize_for_inference(model)
    for _ in range(3):
        assert_near(fast(x), exact(model, x), TF32)
