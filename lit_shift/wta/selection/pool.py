"""One set of active classes for a whole batch, whose logits are a single matrix product.

It has the batch's labels, and draws that follow the labels' running counts. That serves where
frequency tells which classes are likely, and fails where each label has rivals of its own.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lit_shift.wta import seeded
from lit_shift.wta.layer import Layer
from lit_shift.wta.selection.probe import Affine

# In labels for each class: what the weight's own softmax counts for at first, and how many the
# counts remember.
FIRST_COUNT, MOST_COUNT = 0.25, 16
POWER, UNIFORM_SHARE = 0.75, 0.1


class Pool(NamedTuple):
    """Only `spread` makes a pass over the classes."""

    counts: Tensor  # [classes]
    ends: Tensor  # [classes + 1]: the running sum of the chances of being drawn

    @staticmethod
    def starting_from(layer: Layer, x: Tensor, affine: Affine) -> "Pool":
        """A trained layer has no counts yet, so the softmax of the mean sample stands in."""
        mean = x.nan_to_num(0, 0, 0).mean(0, keepdim=True)
        logits = torch.cat([chunk.dense(mean)[0] for _, chunk in layer.chunks(x)])
        classes, shares = len(logits), affine(logits, slice(None)).softmax(0)
        counts = shares.nan_to_num_(1 / classes).mul_(FIRST_COUNT * classes)
        return Pool(counts, counts.new_zeros(classes + 1, dtype=torch.float64))

    def spread(self, draws: float) -> None:
        """Shares so many draws out among the classes. None gets more than one."""
        counts, total = self.counts, self.counts.sum()
        shares = (counts / total).add_(UNIFORM_SHARE / len(counts)).pow_(POWER)
        chances = shares.mul_(draws / shares.sum()).clamp_(max=1)
        torch.cumsum(chances, 0, dtype=torch.float64, out=self.ends[1:])
        counts.mul_((MOST_COUNT * len(counts) / total).clamp_(max=1))

    def draw(self, labels: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        """The classes and their log weights, as [1, any] each.

        This is systematic sampling: a class is drawn if one of evenly spaced points is in its span.
        """
        ends, start = self.ends, seeded.uniform(seed)
        points = torch.arange(math.ceil(ends[-1] - start), device=ends.device).double() + start
        drawn = torch.searchsorted(ends[1:-1], points, right=True)
        classes, places = torch.cat([labels, drawn]).unique(return_inverse=True)
        chances = (ends[classes + 1] - ends[classes]).float()
        chances.index_fill_(0, places[: len(labels)], 1)
        return classes[None], chances.reciprocal_().log_()[None]
