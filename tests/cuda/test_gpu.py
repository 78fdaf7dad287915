"""What only a real GPU can show."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from torch._inductor import cudagraph_trees

from lit_shift import HashedSGD, ShiftConv2d, swap_head, targets
from tests.samples import TINY
from tests.support import HALF

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def trainee(scoring, device="cuda"):
    """Two copies of a model, and for each a function that takes one whole step."""
    model = timm.create_model("addressnet_20", num_classes=900, **TINY).to(device)
    swap_head(model, num_active=8, rehash_every=1, scoring=scoring)
    x, y = torch.randn(9, 3, 12, 10, device=device), torch.randint(900, (9,), device=device)

    def stepper(model):
        optimizer = HashedSGD(model, 0.1, 0.9, max_grad_norm=1)

        def step():
            model.head.fc.samples_seen = 0  # a graph keeps one order among ties
            with torch.autocast("cuda", HALF, cache_enabled=False), targets(model, y):
                loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return model, step

    return stepper(copy.deepcopy(model)), stepper(model)


def assert_identical(a, b):
    torch.cuda.synchronize()
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


@pytest.fixture
def _deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


both_scorings = pytest.mark.parametrize("scoring", ["lookup", "votes"])


@both_scorings
@pytest.mark.usefixtures("_deterministic")
def test_a_side_stream_gives_the_same_bits(scoring):
    (first, step_first), (second, step_second) = trainee(scoring)
    torch.cuda.synchronize()
    for _ in range(3):
        step_first()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)  # work that went to another stream would overtake
            step_second()
        torch.cuda.synchronize()
    assert_identical(first, second)


@both_scorings
def test_a_step_never_waits_for_the_gpu(scoring):
    (model, step), _ = trainee(scoring)
    step()
    before = model.head.fc.weight.detach().clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(20):
            step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(model.head.fc.weight, before)


@both_scorings
def test_a_captured_step_replays(scoring):
    (first, step_first), (second, step_second) = trainee(scoring)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            step_first()
            step_second()
    with torch.cuda.graph(graph, stream=stream):
        step_second()
    for _ in range(2):
        step_first()
        graph.replay()
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=2e-3)


def test_a_first_step_under_reduce_overhead_keeps_its_plans_out_of_the_graphs_pool():
    model = timm.create_model("addressnet_20", **TINY).cuda()
    compiled = torch.compile(copy.deepcopy(model), mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        x, results = torch.randn(3, 3, 13, 19, device="cuda"), []  # a size that has no plan yet
        for own in (compiled, model):
            loss = own(x).square().sum()
            results.append([loss.clone(), *torch.autograd.grad(loss, list(own.parameters()))])
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    assert cudagraph_trees.get_manager(0).new_graph_id().id >= 2


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_a_gpu_that_is_not_the_current_one():
    layer, x = (
        ShiftConv2d(8, 8, groups=2, device="cuda:0"),
        torch.randn(2, 8, 5, 5, device="cuda:0"),
    )
    other = copy.deepcopy(layer).to("cuda:1")
    assert torch.equal(other(x.to("cuda:1")).cpu(), layer(x).cpu())
    with pytest.raises(RuntimeError, match="another device"):
        other(x)
