"""Heads that search at every call, whatever the clock says."""

from types import SimpleNamespace

import torch
from torch import nn

from lit_shift import WTAHashHead
from lit_shift.wta.search import index, searcher, stopwatch

CLASSES, WIDTH = 16_384, 64
# Each edits the weight, the bias and the features.
HARD = {
    "huge features": lambda w, b, x: x[:, :3].add_(40).mul_(torch.randn(len(x), 3).exp()),
    "huge columns": lambda w, b, x: w[:, -2:].mul_(100),
    "mean features": lambda w, b, x: x.add_(20 * torch.randn(x.size(1))),
    "mean row": lambda w, b, x: w.add_(20 * w.std() * torch.randn(x.size(1))),
    "positive features": lambda w, b, x: x.relu_(),
    "strong biases": lambda w, b, x: b.normal_(0, 30 * (x @ w.T).std()),
    "masked classes": lambda w, b, x: b[::2].fill_(-torch.inf),
    "uneven norms": lambda w, b, x: w.mul_(torch.randn(len(w), 1).mul(2).exp()),
    "near duplicates": lambda w, b, x: w.copy_(w[:40].repeat(len(w), 1)[: len(w)] + w / 300),
    "low rank": lambda w, b, x: w.copy_(w[:, :3] @ torch.randn(3, x.size(1))),
    "zero rows": lambda w, b, x: w[: len(w) * 3 // 4].zero_(),
    "zero columns": lambda w, b, x: w[:, ::2].zero_(),
    "zero features": lambda w, b, x: x[::3].zero_(),
    "sparse rows": lambda w, b, x: w.mul_(torch.rand_like(w) < 0.03),
    "tiny": lambda w, b, x: (w.mul_(1e-12), b.mul_(1e-12)),
}


def trained(rows=64, **settings):
    """A head, and features that each favour a few of its classes."""
    head = WTAHashHead.from_linear(nn.Linear(WIDTH, CLASSES), **settings).eval()
    near = head.weight.detach()[torch.randint(CLASSES, (rows,))]
    return head, 20 * near + torch.randn(rows, WIDTH)


def indexed(head, x):
    head.searcher.rebuild(head.layer, head.as_rows(x).detach())
    head.searcher.least_work = 0
    head.searcher.accounts.default_factory = lambda: searcher.Account(9, 1e9, 0.0)
    return head


def searches(log):
    return sum("bounded_topk" in name for name in log.names)


def recall(found, best):
    return (found[:, :, None] == best[:, None]).any(2).double().mean().item()


def charge(monkeypatch, pay):
    """Has the work that the searcher pays for call `pay` with its kind."""

    def charging(kind, function):
        def call(*args):
            pay(kind)
            return function(*args)

        return call

    for kind, owner, name in (
        ("dense", searcher.Layer, "dense_topk"),
        ("search", index, "bounded_topk"),
        ("piece", index, "encode"),
    ):
        monkeypatch.setattr(owner, name, charging(kind, getattr(owner, name)))


class Clock:
    """Time passes only in the work that the searcher pays for, at these prices."""

    def __init__(self, monkeypatch, dense, search, piece):
        self.now, self.prices, self.counts = 0.0, {}, dict.fromkeys(["dense", "search", "piece"], 0)
        self.prices.update(dense=dense, search=search, piece=piece)
        monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=lambda: self.now))
        monkeypatch.setattr(searcher.Searcher, "least_work", 0)
        charge(monkeypatch, self._pay)

    def _pay(self, kind):
        self.now += self.prices[kind]
        self.counts[kind] += 1


class Queue:
    """A GPU's stream, whose work runs after the host has handed it over, and its events."""

    def __init__(self, monkeypatch, dense, search):
        self.host = self.device = 0.0
        self.counts, queue = {"dense": 0, "search": 0, "piece": 0, "waits": 0}, self

        class Event:
            def __init__(self, enable_timing):
                assert enable_timing

            def record(self, stream):
                self.time = max(queue.device, queue.host)

            def query(self):
                return self.time <= queue.host

            def elapsed_time(self, end):
                assert end.query()
                return 1e3 * (end.time - self.time)

        fakes = {"Event": Event, "current_stream": id, "synchronize": lambda _: self.wait()}
        for name, fake in fakes.items():
            monkeypatch.setattr(torch.cuda, name, fake)
        monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=lambda: self.host))
        monkeypatch.setattr(searcher, "stopwatch_for", stopwatch.GpuStopwatch)
        monkeypatch.setattr(searcher.Searcher, "least_work", 0)
        work = {"dense": dense, "search": search, "piece": 0.015}
        charge(monkeypatch, lambda kind: self.run(kind, work[kind]))

    def launch(self, seconds):
        self.host += 1e-5
        self.device = max(self.device, self.host) + seconds

    def run(self, kind, seconds):
        self.counts[kind] += 1
        self.launch(seconds)
        if kind == "search":
            self.wait()

    def wait(self):
        self.host, self.counts["waits"] = max(self.host, self.device), self.counts["waits"] + 1
