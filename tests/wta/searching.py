"""Heads that search at every call, whatever the clock says."""

from types import SimpleNamespace

import torch
from torch import nn

from lit_shift import WTAHashHead
from lit_shift.wta.search import index, searcher

CLASSES, WIDTH = 16_384, 64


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


class Clock:
    """Time passes only in the work that the searcher pays for, at these prices."""

    def __init__(self, monkeypatch, dense, search, piece):
        self.now, self.prices, self.counts = 0.0, {}, dict.fromkeys(["dense", "search", "piece"], 0)
        self.prices.update(dense=dense, search=search, piece=piece)
        monkeypatch.setattr(searcher, "time", SimpleNamespace(perf_counter=lambda: self.now))
        monkeypatch.setattr(searcher.Searcher, "least_work", 0)
        owners = searcher.Layer, index, index
        names = ["dense_topk", "bounded_topk", "encode"]
        for owner, name, kind in zip(owners, names, self.counts, strict=True):
            monkeypatch.setattr(owner, name, self._charging(kind, getattr(owner, name)))

    def _charging(self, kind, function):
        def call(*args):
            self.now += self.prices[kind]
            self.counts[kind] += 1
            return function(*args)

        return call
