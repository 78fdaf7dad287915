"""Chooses between the index and the dense layer, by the time that each has taken.

Dense calls earn a small allowance, which pays for building the index a piece at a time. The search
then runs for as long as it saves time, and where it has lost some it waits for more allowance. So
a run of calls is never much slower than the dense layer, on any processor.

On a GPU, a search waits for it once, and so does each piece of the building. No other call does.
"""

import threading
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
from lit_shift.wta.search.stopwatch import Stopwatch, stopwatch_for
from lit_shift.wta.search.votes import VotesIndex
from lit_shift.wta.search.watch import Watch, stamp_of
from lit_shift.wta.selection.selector import Selector
from lit_shift.wta.settings import Settings

MIN_CLASSES, MIN_WIDTH, MIN_WEIGHTS = 4096, 64, 1 << 20
# A GPU's search takes seven launches and a wait, and so needs so many times a CPU's least work.
# Beyond so many rows, it would read about as much as the dense product does.
GPU_WORK, MOST_GPU_ROWS = 8, 32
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


def can_search(weight: Tensor) -> bool:
    classes, width = weight.shape[:2]
    return (
        classes >= MIN_CLASSES
        and width >= MIN_WIDTH
        and classes * width >= MIN_WEIGHTS
        and type(weight) is nn.Parameter
        and not weight.is_inference()  # which has no version
        and weight.is_contiguous()
        and (weight.dtype != torch.float16 or native.uses_cuda_kernels(weight))
        # A graph could neither wait for the search's verdict, nor follow the weight.
        and not (weight.is_cuda and torch.cuda.is_current_stream_capturing())
        and (weight.is_cpu or weight.is_cuda)
        and native.has_kernels(weight)
    )


@contextmanager
def plain_math(device: torch.device) -> Iterator[None]:
    casts = torch.amp.is_autocast_available(device.type)
    uncast = torch.autocast(device.type if casts else "cpu", enabled=False)
    with torch.inference_mode(False), torch.no_grad(), uncast:
        yield


class Searcher:
    """Has an index of its own, so that inference and training do not disturb each other."""

    # In weights read by one sample. A smaller product is over before a search has started.
    least_work = 1 << 22

    def __init__(self, settings: Settings, selector: Selector) -> None:
        self.settings, self.selector, self.lock = settings, selector, threading.RLock()
        self._forget((), Stopwatch())

    def _forget(self, stamp: tuple, stopwatch: Stopwatch[tuple[Account, int, bool]]) -> None:
        self.index: SearchIndex | VotesIndex | None = None
        self.builder: Generator[None, None, SearchIndex | None] | None = None
        self.watch: Watch | None = None
        self.accounts: dict[tuple, Account] = defaultdict(Account)
        self.stamp, self.stopwatch, self.earned = stamp, stopwatch, -FIRST_PIECE_SECONDS
        self.queries: deque[Tensor] = deque(maxlen=KEPT_CALLS)

    def _follow(self, weight: Tensor, afresh: bool = False) -> None:
        stamp, watch = (stamp_of(weight), self.selector.samples_seen), self.watch
        if afresh or stamp != self.stamp or (watch and not watch.slices):
            with self.lock:
                self._forget(stamp, stopwatch_for(weight.device))

    def uses_votes(self) -> bool:
        return self.settings.scoring == "votes" and self.settings.num_active is not None

    def declines(self, weight: Tensor, rows: int) -> bool:
        """Whether the settings and the sizes alone leave a call to the dense layer."""
        if self.settings.exact_inference or not rows:
            return True
        if self.uses_votes():
            return False
        if weight.is_cpu:
            return weight.numel() * (1 + rows // 8) < self.least_work
        return rows > MOST_GPU_ROWS or weight.numel() < GPU_WORK * self.least_work

    def rebuild(self, layer: Layer, queries: Tensor) -> None:
        """Builds the index at once, for queries like these."""
        with self.lock, plain_math(queries.device):
            self._follow(layer.weight, afresh=True)
            if self.uses_votes():
                self.watch, self.index = Watch.of(layer.weight), VotesIndex(self.settings, layer)
            elif can_search(layer.weight):
                self.queries.append(queries)
                self._build(layer, float("inf"))

    def _build(self, layer: Layer, seconds: float) -> float:
        """Goes on for about so long, and returns the time that it took.

        The device has then caught up, so any stream may use what was built.
        """
        now, index = self.stopwatch.settled_time, None
        began = now()
        if not self.watch:
            self.watch, queries = Watch.of(layer.weight), torch.cat([*self.queries])
            self.builder = build(layer, queries, self.settings.seed)
            self.queries.clear()
        try:
            while self.builder and now() - began < seconds:
                next(self.builder)
        except StopIteration as done:
            index, self.builder = done.value, None
        except torch.OutOfMemoryError:  # the dense layer needs no index
            self.builder = None
        taken, self.index = now() - began, index or self.index
        return taken

    def topk(self, layer: Layer, x: Tensor, k: int, only: Restriction | None) -> Best | None:
        """The values and classes as [rows, k]; or None, which leaves it to the dense layer."""
        rows, weight = x.size(0), layer.weight
        if self.declines(weight, rows):
            return None
        if self.uses_votes():
            return None if only else self._by_votes(layer, x, k)
        if (
            4 * k > most_computed(weight.size(0), rows)
            or torch.are_deterministic_algorithms_enabled()
            or not can_search(weight)
        ):
            return None
        return self._timed(layer, x, k, only)

    def _by_votes(self, layer: Layer, x: Tensor, k: int) -> Best | None:
        self._follow(layer.weight)
        if not (self.index and self.watch and self.watch.is_intact()):
            self.rebuild(layer, x)
        if isinstance(index := self.index, VotesIndex) and index.can_rank:
            return index.topk(layer, x, k, self.settings.search_effort)
        return None

    def _timed(self, layer: Layer, x: Tensor, k: int, only: Restriction | None) -> Best | None:
        self._follow(layer.weight)
        self._book_finished_calls()
        rows, stopwatch, watch, index = x.size(0), self.stopwatch, self.watch, self.index
        # A GPU's dense product takes as long for many rows as for few, so they share no account.
        size = rows.bit_length() if x.is_cpu else rows
        account, start = self.accounts[size, k.bit_length(), only is None], stopwatch.mark()
        if watch and isinstance(index, SearchIndex) and account.may_search():
            best = index.topk(layer, x, k, self.settings.search_effort, only, watch)
            stopwatch.stop((account, rows, True), start)
            return best
        best = layer.dense_topk(x, k, only)
        stopwatch.stop((account, rows, False), start)
        if not index and (self.builder or not watch):
            self._spend(layer, x, ALLOWANCE * account.dense_per_row * rows)
        return best

    def _book_finished_calls(self) -> None:
        stopwatch = self.stopwatch
        while stopwatch.laps and (finished := stopwatch.finished()):
            (account, rows, searched), seconds = finished
            if searched:
                account.searched(rows, seconds)
            else:
                account.multiplied(rows, seconds, earns=self.index is not None)
                self.earned += ALLOWANCE * seconds

    def _spend(self, layer: Layer, x: Tensor, each_earns: float) -> None:
        if not self.watch and self.earned + KEPT_CALLS * each_earns > 0:
            self.queries.append(x.detach()[:: -(-len(x) // KEPT_ROWS)].clone())
        if self.earned > 0 and self.lock.acquire(blocking=False):
            try:
                with plain_math(x.device):
                    self.earned += FIRST_PIECE_SECONDS * (not self.watch)
                    self.earned -= self._build(layer, self.earned)
            finally:
                self.lock.release()
