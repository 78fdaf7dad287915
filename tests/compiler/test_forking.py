"""A model that was optimized, and used on several threads, before a fork."""

import multiprocessing
import threading
import time

import pytest
import timm
import torch

from lit_shift import optimize_for_inference
from lit_shift.compiler import forking
from tests.samples import TINY
from tests.support import assert_near, using_backend, using_threads

pytestmark = [pytest.mark.cpu_kernels, pytest.mark.filterwarnings("ignore:.*use of fork")]


def in_child(call):
    """What `call` returns or raises in a forked process."""
    context = multiprocessing.get_context("fork")
    results, sender = context.Pipe(duplex=False)

    def answer():
        try:
            sender.send(call())
        except Exception as error:
            sender.send(error)

    child = context.Process(target=answer)
    child.start()
    try:
        assert results.poll(30), "the child hangs"
        return results.recv()
    finally:
        child.kill()
        child.join()


def optimized(**settings):
    return optimize_for_inference(timm.create_model("addressnet_20", **TINY, **settings))


@pytest.mark.parametrize("can_pause", [True, False])
def test_it_runs_in_the_child_and_still_in_the_parent(can_pause, monkeypatch):
    if not can_pause:
        monkeypatch.setattr(forking, "_omp_pause", lambda: None)
    fast, x = optimized(), torch.randn(3, 3, 16, 16)

    def call():
        return fast(x).tolist(), torch.get_num_threads()

    with using_threads(2):
        logits, _ = call()
        assert in_child(call) == (logits, 2 if can_pause else 1)
        assert call() == (logits, 2)


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_another_thread_may_be_inside_a_call(backend, monkeypatch):
    x, inside, dropout = torch.randn(2, 3, 8, 8), threading.Event(), torch.nn.functional.dropout

    def slow_once(*arguments):
        if not inside.is_set():
            inside.set()
            time.sleep(0.1)
        return dropout(*arguments)

    with using_backend(backend), using_threads(2):
        fast = optimized(global_pool="max")  # this head runs in Python, under a lock
        expected = fast(x)
        monkeypatch.setattr(torch.nn.functional, "dropout", slow_once)
        other = threading.Thread(target=fast, args=(x,))
        other.start()
        assert inside.wait(30)
        assert_near(torch.tensor(in_child(lambda: fast(x).tolist())), expected)
        other.join()


def test_a_gpus_model_raises_at_once():
    fast = optimized()
    fast.device = torch.device("cuda", 0)
    error = in_child(lambda: fast(torch.randn(1, 3, 8, 8)))
    assert isinstance(error, RuntimeError) and "'spawn'" in str(error)
