"""Chooses between the index and the dense layer, by the time that each has taken.

Dense calls earn a small allowance, which pays for building the index a piece at a time. The search
then runs for as long as it saves time, and where it has lost some it waits for more allowance. So
a run of calls is never much slower than the dense layer, on any processor.
"""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lit_shift import native
from lit_shift.wta.layer import Layer
from lit_shift.wta.search.index import SearchIndex, build, most_computed
from lit_shift.wta.search.restriction import Restriction
from lit_shift.wta.search.votes import VotesIndex
from lit_shift.wta.search.watch import Watch, stamp_of
from lit_shift.wta.selection.selector import Selector
from lit_shift.wta.settings import Settings

MIN_CLASSES, MIN_WIDTH, MIN_WEIGHTS = 4096, 64, 1 << 20
ALLOWANCE = 1 / 25  # of the dense calls' time
# Building starts with a piece that may take about so long, and so waits until that is earned.
FIRST_PIECE_SECONDS = 0.02
KEPT_CALLS, KEPT_ROWS = 64, 64  # of the queries for which the index is then made
TIMED_CALLS, MOST_SAVED_CALLS = 2, 16
Best = tuple[Tensor, Tensor]


@dataclass
class Account:
    """For calls of about one size. Times are in seconds."""

    dense_calls: int = 0
    dense_per_row: float = float("inf")
    balance: float = 0.0

    def may_search(self) -> bool:
        return self.dense_calls >= TIMED_CALLS and self.balance >= 0

    def searched(self, rows: int, seconds: float) -> None:
        dense = self.dense_per_row * rows
        self.balance = min(self.balance + dense - seconds, MOST_SAVED_CALLS * dense)

    def multiplied(self, rows: int, seconds: float, earns: bool) -> None:
        self.dense_calls += 1
        self.dense_per_row = min(self.dense_per_row, seconds / rows)
        self.balance += earns * ALLOWANCE * seconds


def can_search(layer: Layer) -> bool:
    weight = layer.weight
    classes, width = weight.shape[:2]
    return (
        classes >= MIN_CLASSES
        and width >= MIN_WIDTH
        and classes * width >= MIN_WEIGHTS
        and weight.is_cpu
        and weight.dtype in (torch.float32, torch.bfloat16)
        and type(weight) is nn.Parameter
        and not weight.is_inference()  # which has no version
        and weight.is_contiguous()
        and native.has_kernels(weight)
        and not native.uses_cuda_kernels(weight)
    )


@contextmanager
def plain_math() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


class Searcher:
    """Has an index of its own, so that inference and training do not disturb each other."""

    # In weights read by one sample. A smaller product is over before a search has started.
    least_work = 1 << 22

    def __init__(self, settings: Settings, selector: Selector) -> None:
        self.settings, self.selector, self.lock = settings, selector, threading.RLock()
        self._forget(())

    def _forget(self, stamp: tuple) -> None:
        self.index: SearchIndex | VotesIndex | None = None
        self.builder: Generator[None, None, SearchIndex | None] | None = None
        self.watch: Watch | None = None
        self.accounts: dict[tuple, Account] = defaultdict(Account)
        self.stamp, self.earned = stamp, -FIRST_PIECE_SECONDS
        self.queries: deque[Tensor] = deque(maxlen=KEPT_CALLS)

    def _follow(self, weight: Tensor) -> None:
        stamp = stamp_of(weight), self.selector.samples_seen
        if stamp != self.stamp or (self.watch and not self.watch.is_intact()):
            with self.lock:
                self._forget(stamp)

    def uses_votes(self) -> bool:
        return self.settings.scoring == "votes" and self.settings.num_active is not None

    def rebuild(self, layer: Layer, queries: Tensor) -> None:
        """Builds the index at once, for queries like these."""
        with self.lock, plain_math():
            self._forget((stamp_of(layer.weight), self.selector.samples_seen))
            if self.uses_votes():
                self.watch, self.index = Watch.of(layer.weight), VotesIndex(self.settings, layer)
            elif can_search(layer):
                self.queries.append(queries)
                self._build(layer, float("inf"))

    def _build(self, layer: Layer, seconds: float) -> float:
        """Goes on for about so long, and returns the time that it took."""
        began = time.perf_counter()
        if not self.watch:
            self.watch, queries = Watch.of(layer.weight), torch.cat([*self.queries])
            self.builder = build(layer, queries, self.settings.seed)
            self.queries.clear()
        try:
            while self.builder and time.perf_counter() - began < seconds:
                next(self.builder)
        except StopIteration as done:
            self.index, self.builder = done.value, None
        return time.perf_counter() - began

    def topk(self, layer: Layer, x: Tensor, k: int, only: Restriction | None) -> Best | None:
        """The values and classes as [rows, k]; or None, which leaves it to the dense layer."""
        rows, weight = x.size(0), layer.weight
        if self.settings.exact_inference or not rows:
            return None
        if self.uses_votes():
            return None if only else self._by_votes(layer, x, k)
        if weight.numel() * (1 + rows // 8) < self.least_work or not can_search(layer):
            return None
        if (
            4 * k > most_computed(weight.size(0), rows)
            or torch.are_deterministic_algorithms_enabled()
        ):
            return None
        return self._timed(layer, x, k, only)

    def _by_votes(self, layer: Layer, x: Tensor, k: int) -> Best | None:
        self._follow(layer.weight)
        if not self.index:
            self.rebuild(layer, x)
        if isinstance(index := self.index, VotesIndex) and index.can_rank:
            return index.topk(layer, x, k, self.settings.search_effort)
        return None

    def _timed(self, layer: Layer, x: Tensor, k: int, only: Restriction | None) -> Best:
        self._follow(layer.weight)
        rows, index, began = x.size(0), self.index, time.perf_counter()
        account = self.accounts[rows.bit_length(), k.bit_length(), only is None]
        if isinstance(index, SearchIndex) and account.may_search():
            best = index.topk(layer, x, k, self.settings.search_effort, only)
            account.searched(rows, time.perf_counter() - began)
            return best
        best = layer.dense_topk(x, k, only)
        seconds = time.perf_counter() - began
        account.multiplied(rows, seconds, earns=index is not None)
        if not index and (self.builder or not self.watch):
            self._earn(layer, x, ALLOWANCE * seconds)
        return best

    def _earn(self, layer: Layer, x: Tensor, seconds: float) -> None:
        self.earned += seconds
        if not self.watch and self.earned + KEPT_CALLS * seconds > 0:
            self.queries.append(x.detach()[:: -(-len(x) // KEPT_ROWS)].clone())
        if self.earned > 0 and self.lock.acquire(blocking=False):
            try:
                with plain_math():
                    self.earned += FIRST_PIECE_SECONDS * (not self.watch)
                    self.earned -= self._build(layer, self.earned)
            finally:
                self.lock.release()
