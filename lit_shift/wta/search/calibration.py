"""Finds the cheapest setting that reaches a recall."""

import bisect
import dataclasses
import math
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from lit_shift._errors import InputError
from lit_shift.wta import seeded
from lit_shift.wta.layer import Layer
from lit_shift.wta.search.index import SearchIndex
from lit_shift.wta.settings import MAX_SECTIONS, Settings, check_int

if TYPE_CHECKING:
    from lit_shift.wta.head import WTAHashHead

HASH_COUNTS = (32, 64, 128, 192, 256, 384, 512, 1024)
# Recall is measured on about this many active classes at a time, over all samples.
CHUNK_ELEMENTS = 1 << 22
# Timing takes this many rounds, or as few as three once it has lasted so many seconds.
TIMING_ROUNDS, TIMING_SECONDS = 30, 0.5


class Calibration(NamedTuple):
    """What `WTAHashHead.calibrate` returns."""

    settings: dict[str, Any]
    recall: float  # on the held-out rows
    held_out_rows: int
    tuning_recall: float
    cost: float  # the estimated work, as a share of the dense layer's


def recall_of(index: SearchIndex, x: Tensor, best: Tensor, count: int) -> float:
    """The share of `best`, [rows, k], that is among its sample's `count` active classes."""
    size, found = max(CHUNK_ELEMENTS // count, 1), []
    for rows, wanted in zip(x.split(size), best.split(size), strict=True):
        active = index.select(rows, count)
        positions = torch.searchsorted(active, wanted.contiguous()).clamp_(max=count - 1)
        found.append(active.gather(1, positions) == wanted)
    return torch.cat(found).double().mean().item()


def time_interleaved(calls: Sequence[Callable[[], Any]], device: torch.device) -> list[float]:
    """Each call's shortest time in seconds. They take turns, so that noise falls on all alike."""
    shortest, began = [math.inf] * len(calls), time.perf_counter()
    for round_ in range(TIMING_ROUNDS):
        for number, call in enumerate(calls):
            start = time.perf_counter()
            call()
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
            shortest[number] = min(shortest[number], time.perf_counter() - start)
        if round_ >= 2 and time.perf_counter() - began > TIMING_SECONDS:
            break
    return shortest


def _relative_cost(settings: Settings, classes: int, width: int) -> float:
    """The work of a hashed call, as a share of the dense layer's.

    Reading one weight counts as 1, a look-up as a tenth, and a vote as 6.
    """
    sections = settings.num_hashes * settings.sections
    scoring = sections / 10
    if settings.scoring == "votes":
        scoring = 6 * settings.num_hashes / settings.buckets
    work = classes * (scoring + 1) + 4 * sections * settings.window
    return (work + (settings.num_active or 0) * width) / (classes * width)


def find_settings(x: Tensor, layer: Layer, base: Settings, recall: float, k: int) -> Calibration:
    """`base` with the cheapest `num_hashes` and `num_active` that reach `recall` on `x`."""
    if not 0 < recall <= 1:
        raise ValueError(f"recall must be above 0 and at most 1, got {recall}")
    if len(x) < 2 or not x.isfinite().all():
        raise ValueError(f"calibration needs two or more rows, all finite; got {len(x)} rows")
    (classes, width), half = layer.weight.shape[:2], len(x) // 2
    if half * (1 - recall) < 1 - 1e-6 and recall < 1:
        needed = 2 * math.ceil(1 / (1 - recall) - 1e-6)
        message = f"{len(x)} rows cannot show a recall of {recall}; that takes {needed} or more"
        warnings.warn(message, stacklevel=3)
    shuffle = torch.from_numpy(seeded.splitmix64(base.seed, len(x)).argsort()).to(x.device)
    x = x[shuffle]
    best = layer.topk(None, x, k)[1]
    held_out, tuning = (x[:half], best[:half]), (x[half:], best[half:])
    # Two standard errors above the goal, so that the choice holds on other rows.
    goal = min(recall + 2 * math.sqrt(recall * (1 - recall) / len(tuning[0])), 1)
    counts = sorted(
        {min(max(round(2 ** (i / 4)), k), classes) for i in range(4 * classes.bit_length() + 1)}
    )

    cheapest: tuple[float, Settings, SearchIndex] | None = None
    for hashes in (h for h in HASH_COUNTS if h * base.sections <= MAX_SECTIONS):
        settings = dataclasses.replace(base, num_hashes=hashes, num_active=0)
        if cheapest and _relative_cost(settings, classes, width) >= cheapest[0]:
            break
        index = SearchIndex(settings, *layer.detached(), layer.product.unit_rows)
        enough = bisect.bisect_left(counts, goal, key=partial(recall_of, index, *tuning))
        settings = dataclasses.replace(settings, num_active=counts[enough])
        cost = _relative_cost(settings, classes, width)
        if cheapest is None or cost < cheapest[0]:
            cheapest = cost, settings, index

    # Should the held-out rows disagree, more classes are taken until they do not.
    assert cheapest is not None
    _, settings, index = cheapest
    for count in counts[counts.index(settings.num_active or 0) :]:
        if (measured := recall_of(index, *held_out, count)) >= recall:
            break
    settings = dataclasses.replace(settings, num_active=count)
    cost = _relative_cost(settings, classes, width)
    if cost >= 1:
        warnings.warn(f"at a recall of {recall}, hashing saves nothing on this layer", stacklevel=3)
    tuned = recall_of(index, *tuning, count)
    return Calibration(dataclasses.asdict(settings), measured, half, tuned, cost)


def calibrate(
    head: "WTAHashHead",
    features: Tensor,
    recall: float = 0.999,
    k: int = 1,
    *,
    batch_size: int | None = 1,
) -> Calibration:
    """Sets the cheapest `num_hashes` and `num_active` that reach a recall.

    It tunes on half of the rows, to two standard errors above `recall`, and measures the other
    half. Only if that falls short does it raise `num_active` further. Then it times `topk` on
    the head's device, and sets `exact_inference` if the exact form is faster.

    Args:
        features: [..., in_features], like those that the head will get.
        recall: The share of the exact top `k` classes that must be active.
        k: As `topk` will be called.
        batch_size: The rows of the calls that are timed. None times nothing and always hashes,
            which makes the result repeatable.

    Returns:
        A named tuple of the new `settings`, the `recall` on the `held_out_rows`, the
            `tuning_recall`, and `cost`, the estimated work as a share of the dense layer's.
            The figures are those of hashing, even under `exact_inference`.

    Raises:
        ValueError: An argument is out of its range, or the features are not finite, have
            fewer than two rows, or do not fit the head.

    Warns:
        UserWarning: There are fewer than `2 / (1 - recall)` rows, or hashing does not pay.
    """
    if head.partition:
        raise InputError("a sharded head cannot be calibrated; load its state into a whole head")
    layer = head.layer
    x, k = head.as_rows(features).detach(), check_int("k", k, 1, head.num_classes)
    if batch_size is not None:
        batch_size = check_int("batch_size", batch_size, 1)
    result = find_settings(x, layer.holding(*layer.detached()), head._settings, recall, k)
    tuned = {name: result.settings[name] for name in ("num_hashes", "num_active")}
    head.configure(**tuned, exact_inference=False)
    if batch_size:
        batch = x[torch.arange(batch_size, device=x.device) % len(x)]
        with torch.no_grad():
            calls = [partial(head.topk, batch, k, exact=exact) for exact in (False, True)]
            hashed, dense = time_interleaved(calls, x.device)
        if dense < hashed:
            head.configure(exact_inference=True)
            warnings.warn(
                f"at a recall of {recall} and a batch of {batch_size}, hashing is "
                f"{dense / hashed:.2f} times as fast as the dense layer, so this head's "
                "inference is now exact. Pass the batch_size that you will use.",
                stacklevel=2,
            )
    return result._replace(settings=head.settings)
