"""One set of active classes for a whole batch, whose logits are a single matrix product.

It is drawn by the labels' running counts. That serves where frequency tells which classes are
likely, and fails where each label has rivals of its own. No size depends on a value on the device.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift.wta.layer import Layer
from lit_shift.wta.losses.active import NOT_COUNTED, Choice
from lit_shift.wta.losses.labels import positions_among
from lit_shift.wta.selection.probe import Affine

# In labels for each class: what the weight's own softmax counts for at first, and how many the
# counts remember.
FIRST_COUNT, MOST_COUNT = 0.25, 16
POWER, UNIFORM_SHARE = 0.75, 0.1
CERTAIN = 1 << 40  # chances are integers, whose running sum is the same in any order
GOLDEN = int(CERTAIN * (5**0.5 - 1) / 2) | 1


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
        return Pool(counts, counts.new_zeros(classes + 1, dtype=torch.int64))

    def add_labels(self, forced: Tensor) -> None:
        labels = forced.flatten()
        self.counts.index_add_(0, labels.clamp(min=0), (labels >= 0).float())

    def spread(self, draws: int) -> None:
        """Shares so many draws out. What would give a class more than one goes to the others."""
        counts, total = self.counts, self.counts.sum()
        shares = self.ends[1:].copy_(
            (counts / total).add_(UNIFORM_SHARE / len(counts)).pow_(POWER).mul_(CERTAIN >> 4)
        )
        largest = shares.topk(draws).values
        rest = (shares.sum() - largest.cumsum(0) + largest).double()
        scale = (torch.arange(draws, 0, -1, device=rest.device) / rest).amax() * CERTAIN
        shares.copy_(shares.double().mul_(scale).ceil_().clamp_(max=CERTAIN)).cumsum_(0)
        counts.mul_((MOST_COUNT * len(counts) / total).clamp_(max=1))

    def draw(self, draws: int, turn: int) -> Choice:
        """Systematic sampling: a class is drawn if one of evenly spaced points is in its span.

        The points move on by the golden ratio at each turn, so a class comes back at even gaps.
        """
        ends, start = self.ends, turn * GOLDEN % CERTAIN
        points = torch.arange(draws, device=ends.device).mul_(CERTAIN).add_(start)
        classes = torch.searchsorted(ends[1:-1], points, right=True)
        chances = (ends[classes + 1] - ends[classes]).float()  # the default dtype may have 16 bits
        return Choice(classes[None], (CERTAIN / chances).log_()[None])


def beside_labels(pool: Choice, labels: Tensor) -> Choice:
    """Gives each sample's label, [rows, 1], a column of its own, so that the pool stays small."""
    own = labels.clamp(min=0)
    log_weights = F.pad(pool.log_weights, (0, 1)).repeat(len(own), 1)
    twins = positions_among(pool.drawn, own)
    log_weights.scatter_(1, twins.clamp(min=0), log_weights[:, :1].where(twins < 0, NOT_COUNTED))
    return Choice(pool.drawn, log_weights, own)


def with_labels(pool: Choice, labels: Tensor, keeps_size: bool) -> Choice:
    """Takes these classes in for certain. One that repeats counts once, or is dropped."""
    classes, order = torch.cat([labels, pool.drawn[0]]).sort(stable=True)
    log_weights = F.pad(pool.log_weights[0], (len(labels), 0))[order]
    is_first = F.pad(classes.diff() != 0, (1, 0), value=True)
    if keeps_size:
        return Choice(classes[None], log_weights.where(is_first, NOT_COUNTED)[None])
    return Choice(classes[is_first][None], log_weights[is_first][None])
