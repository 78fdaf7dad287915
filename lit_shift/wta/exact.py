"""Exact results, a chunk of the classes at a time, so that the full logits never exist."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lit_shift.wta.product import DOT, Product

# A chunk holds about this many logits, and at least so many classes.
CHUNK_LOGITS, MIN_CHUNK_CLASSES = 1 << 21, 1024


def _chunks(
    x: Tensor, weight: Tensor, bias: Tensor | None
) -> Iterator[tuple[int, Tensor, Tensor | None]]:
    """Each chunk's first class, weight and bias."""
    size = max(CHUNK_LOGITS // max(len(x), 1), MIN_CHUNK_CLASSES)
    weights = weight.split(size)
    biases = [None] * len(weights) if bias is None else bias.split(size)
    return zip(range(0, len(weight), size), weights, biases, strict=True)


def exact_topk(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    k: int,
    restrict: Callable[[Tensor, int], Tensor] | None = None,
    product: Product = DOT,
) -> tuple[Tensor, Tensor]:
    """The dense logits' `topk(k)`. `restrict` masks a chunk, given its first class."""
    best = None
    for first, *layer in _chunks(x, weight, bias):
        logits = product.dense(x, *layer)
        if restrict:
            logits = restrict(logits, first)
        values, indices = logits.topk(min(k, logits.size(1)))
        indices = indices + first
        if best is not None:
            values, indices = torch.cat([best[0], values], 1), torch.cat([best[1], indices], 1)
            values, positions = values.topk(min(k, values.size(1)))
            indices = indices.gather(1, positions)
        best = values, indices
    assert best is not None
    return best


class ClassReduction(Protocol):
    """Reduces each sample's logits to a few numbers, a range of classes at a time."""

    def of_range(self, logits: Tensor, first: int, labels: Tensor) -> Tensor:
        """[rows, any], from the logits of the classes from `first` on, in at least float32."""

    def merge(self, parts: Tensor) -> Tensor:
        """[rows, any], from those of several ranges as [ranges, rows, any]."""


def reduce_classes(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    reduction: ClassReduction,
    product: Product,
    first_class: int = 0,
) -> Tensor:
    """The rows are those of the classes from `first_class` on. The backward pass recomputes."""

    def reduce_chunk(first: int, rows: Tensor, biases: Tensor | None) -> Tensor:
        logits = product.dense(x, rows, biases)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return reduction.of_range(logits, first_class + first, labels)

    chunks = list(_chunks(x, weight, bias))
    if len(chunks) > 1 and torch.is_grad_enabled():
        parts = [checkpoint(reduce_chunk, *each, use_reentrant=False) for each in chunks]
    else:
        parts = [reduce_chunk(*each) for each in chunks]
    return reduction.merge(torch.stack(parts))


class SoftmaxSums(NamedTuple):
    """Reduces to [rows, 2 + n]: the log-sum-exp, the weighted sum, and the labels' logits."""

    classes: int
    class_weight: Tensor | None

    def of_range(self, logits: Tensor, first: int, labels: Tensor) -> Tensor:
        count, class_weight = logits.size(1), self.class_weight
        positions = (labels - first).clamp(0, count - 1)
        picked = torch.where(positions == labels - first, logits.gather(1, positions), 0)
        weighted = logits if class_weight is None else logits * class_weight[first:][:count]
        return torch.column_stack([logits.logsumexp(1), weighted.sum(1), picked])

    def merge(self, parts: Tensor) -> Tensor:
        return torch.column_stack([parts[:, :, 0].logsumexp(0), parts[:, :, 1:].sum(0)])

    def nll(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        """Negative log-likelihoods: the labels', [rows, n], and their mean over all classes.

        The mean, [rows], is weighted by `class_weight`. Label smoothing needs it.
        """
        normaliser, total, picked = sums[:, 0], sums[:, 1], sums[:, 2:]
        mean_weight = 1 if self.class_weight is None else self.class_weight.mean()
        return normaliser[:, None] - picked, normaliser * mean_weight - total / self.classes
