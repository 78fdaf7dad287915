"""Finds the least effort with which `topk` reaches a recall."""

import bisect
import math
import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from lit_shift._errors import InputError
from lit_shift.wta import seeded
from lit_shift.wta.layer import Layer
from lit_shift.wta.search.index import SearchIndex, most_computed
from lit_shift.wta.search.searcher import plain_math
from lit_shift.wta.search.votes import VotesIndex
from lit_shift.wta.settings import check_int

if TYPE_CHECKING:
    from lit_shift.wta.head import WTAHashHead

# Under votes, recall is measured on about this many active classes at a time, over all samples.
CHUNK_ELEMENTS = 1 << 22


class Calibration(NamedTuple):
    """What `WTAHashHead.calibrate` returns."""

    settings: dict[str, Any]
    recall: float  # on the held-out rows
    held_out_rows: int
    tuning_recall: float
    cost: float  # the bytes that a query reads, as a share of the weight's


class _Trial(NamedTuple):
    """Queries, and their exact top classes."""

    searched: SearchIndex | VotesIndex | None
    layer: Layer
    x: Tensor
    best: Tensor
    batch_size: int

    def measure(self, effort: float) -> tuple[float, float]:
        """The recall, and the cost."""
        index, layer, x, best, batch_size = self
        classes, k, weight = len(layer.weight), best.size(1), layer.weight
        if index is None:
            return 1.0, 1.0
        if isinstance(index, VotesIndex):
            count = index.count(k, effort)
            pieces = x.split(max(CHUNK_ELEMENTS // count, 1))
            found = torch.cat([index.topk(layer, rows, k, effort)[1] for rows in pieces])
            cost = count / classes
        else:
            limit = most_computed(classes, batch_size)
            _, found, computed = index.bounded(layer, x, k, effort, limit)
            found = torch.where(computed[:, None] < 0, best, found)
            rows = torch.where(computed < 0, classes - 1 - computed, computed).double().mean()
            cost = rows.item() / classes + index.nbytes / weight.nbytes
        ranked = torch.cat([found, best], 1).sort().values
        return (ranked.diff() == 0).sum().item() / best.numel(), cost


def _efforts(index: SearchIndex | VotesIndex | None) -> list[float]:
    """In rising order. The last one misses nothing."""
    if isinstance(index, VotesIndex):
        steps = range(4 * index.classes.bit_length() + 1)
        return [2 ** (step / 4) / (index.settings.num_active or 1) for step in steps]
    return [*(step / 20 for step in range(31)), 2.0, 100.0] if index else [1.0]


def calibrate(
    head: "WTAHashHead",
    features: Tensor,
    recall: float = 0.999,
    k: int = 1,
    *,
    batch_size: int | None = 1,
) -> Calibration:
    """Builds `topk`'s index at once, and sets the least `search_effort` that reaches a recall.

    It tunes on half of the rows, to two standard errors above `recall`, and measures the other
    half. Only if that falls short does it raise the effort further. Training is not affected.
    Where the head does not search, as when it is small, the recall is 1 and nothing changes.

    Args:
        features: [..., in_features], like those that the head will get. The index is centred on
            their mean.
        recall: The share of the exact top `k` classes that must be found.
        k: As `topk` will be called.
        batch_size: The rows of a call; None counts as 1. In a larger batch, a sample goes over
            to the dense layer sooner.

    Returns:
        A named tuple of the new `settings`, the `recall` on the `held_out_rows`, the
            `tuning_recall`, and `cost`, the bytes that a sample reads as a share of the weight's.

    Raises:
        ValueError: An argument is out of its range, or the features are not finite, have
            fewer than two rows, or do not fit the head.

    Warns:
        UserWarning: There are fewer than `2 / (1 - recall)` rows. Unless the scoring is `votes`,
            the effort then stays at least the default's.
    """
    if head.partition:
        raise InputError("a sharded head cannot be calibrated; load its state into a whole head")
    layer, searcher = head.layer, head.searcher
    x, k = head.as_rows(features).detach(), check_int("k", k, 1, head.num_classes)
    batch_size = 1 if batch_size is None else check_int("batch_size", batch_size, 1)
    if not 0 < recall <= 1:
        raise ValueError(f"recall must be above 0 and at most 1, got {recall}")
    if len(x) < 2 or not x.isfinite().all():
        raise ValueError(f"calibration needs two or more rows, all finite; got {len(x)} rows")
    half = len(x) // 2
    if (too_few := half * (1 - recall) < 1 - 1e-6) and recall < 1:
        needed = 2 * math.ceil(1 / (1 - recall) - 1e-6)
        message = f"{len(x)} rows cannot show a recall of {recall}; that takes {needed} or more"
        warnings.warn(message, stacklevel=2)
    shuffle = torch.from_numpy(seeded.splitmix64(searcher.settings.seed, len(x)).argsort())
    x = x[shuffle.to(x.device)].to(layer.weight.dtype)
    searcher.rebuild(layer, x[half:])
    with plain_math(x.device):
        best, index = layer.topk(None, x, k)[1], searcher.index
        held_out, tuning = (
            _Trial(index, layer, x[rows], best[rows], batch_size)
            for rows in (slice(half), slice(half, None))
        )
        goal = min(recall + 2 * math.sqrt(recall * (1 - recall) / len(tuning.x)), 1)
        efforts = [e for e in _efforts(index) if e >= too_few or searcher.uses_votes()]
        enough = bisect.bisect_left(
            efforts, goal, hi=len(efforts) - 1, key=lambda effort: tuning.measure(effort)[0]
        )
        for effort in efforts[enough:]:
            measured, cost = held_out.measure(effort)
            if measured >= recall:
                break
        tuned = tuning.measure(effort)[0]
    if index:
        head.tune_search(search_effort=effort, exact_inference=False)
    return Calibration(head.settings, measured, half, tuned, cost)
