"""Exact results, a slice of the classes at a time, so that the full logits never exist."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# A slice holds about this many logits, and never fewer classes than NARROWEST.
LOGITS, NARROWEST = 1 << 21, 1024


def _slices(
    x: Tensor, weight: Tensor, bias: Tensor | None
) -> Iterator[tuple[int, Tensor, Tensor | None]]:
    size = max(LOGITS // max(len(x), 1), NARROWEST)
    weights = weight.split(size)
    biases = [None] * len(weights) if bias is None else bias.split(size)
    return zip(range(0, len(weight), size), weights, biases, strict=True)


def exact_topk(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    k: int,
    restrict: Callable[[Tensor, int], Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """`restrict` masks a slice's logits, given its first class."""
    best = None
    for first, *layer in _slices(x, weight, bias):
        logits = F.linear(x, *layer)  # type: ignore[arg-type]
        if restrict:
            logits = restrict(logits, first)
        values, indices = logits.topk(min(k, logits.size(1)))
        indices = indices + first
        if best is not None:
            values, indices = torch.cat([best[0], values], 1), torch.cat([best[1], indices], 1)
            values, places = values.topk(min(k, values.size(1)))
            indices = indices.gather(1, places)
        best = values, indices
    assert best is not None
    return best


def exact_loss_terms(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, class_weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The negative log-probability of each label, and its weighted mean over the classes."""

    def summary(first: int, rows: Tensor, offsets: Tensor | None) -> Tensor:
        logits = F.linear(x, rows, offsets)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        places = (labels - first).clamp(0, len(rows) - 1)
        picked = torch.where(places == labels - first, logits.gather(1, places), 0)
        weighted = logits if class_weight is None else logits * class_weight[first:][: len(rows)]
        return torch.column_stack([logits.logsumexp(1), weighted.sum(1), picked])

    slices = list(_slices(x, weight, bias))
    if len(slices) > 1 and torch.is_grad_enabled():
        parts = torch.stack([checkpoint(summary, *each, use_reentrant=False) for each in slices])
    else:
        parts = torch.stack([summary(*each) for each in slices])
    normaliser, sums = parts[:, :, 0].logsumexp(0), parts[:, :, 1:].sum(0)
    mean_weight = 1 if class_weight is None else class_weight.mean()
    return normaliser[:, None] - sums[:, 1:], normaliser * mean_weight - sums[:, 0] / len(weight)
