"""Checks labels, and lines them up with a head's rows of features."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lit_shift.functional.checks import refuse

# A soft target that spreads over more classes than there is room for forces in this many.
MOST_SOFT = 8
# Fills lists of classes, as torch's default `ignore_index` does.
PADDING = -100


def class_indices(labels: Tensor, classes: int, ignore_index: int) -> Tensor:
    """As int64, with -1 for the ignored ones."""
    if labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool:
        raise TypeError(f"labels must be integer class indices, got {labels.dtype}")
    labels = labels.long()
    ignored = labels == ignore_index
    wrong = ((labels < 0) | (labels >= classes)) & ~ignored
    message = f"labels must be from 0 to {classes - 1}, or ignore_index ({ignore_index})"
    refuse(wrong, message, lambda: f"; got {labels[wrong][0]}")
    return labels.masked_fill(ignored, -1)


class Shown(NamedTuple):
    """What `targets` shows to a head."""

    labels: Sequence[Tensor]
    ignore_index: int

    @property
    def soft(self) -> bool:
        return any(labels.is_floating_point() for labels in self.labels)

    def forced(
        self, leading: torch.Size, classes: int, num_active: int, device: torch.device
    ) -> Tensor:
        """[rows, any]: the classes to force in for features with these leading dimensions."""
        # Half of the active classes are left to the labels' rivals.
        columns, most = [], max(num_active // (2 * len(self.labels)), MOST_SOFT)
        for labels in self.labels:
            if labels.is_floating_point():
                own = _likeliest(labels.to(device), classes, most)
            else:
                own = class_indices(labels.to(device), classes, self.ignore_index)[..., None]
            columns.append(_per_row(own, leading))
        return torch.cat(columns, 1)


def _likeliest(probabilities: Tensor, classes: int, most: int) -> Tensor:
    """[..., most]: the classes above a row's lowest value if they fit, else MOST_SOFT of them."""
    if probabilities.shape[-1:] != (classes,):
        raise ValueError(
            f"soft targets must have shape [..., {classes}], got {list(probabilities.shape)}; "
            "class indices must be integers"
        )
    probabilities = probabilities.detach()
    lowest = probabilities.amin(-1, keepdim=True)
    values, indices = probabilities.topk(min(most + 1, classes))
    indices = indices.masked_fill(values <= lowest, -1)
    if most >= classes:
        return indices
    overflows = values[..., most:] > lowest
    # Unlike a teacher's distribution, a set of labels has equal values, or few that add up to more
    # than 1.
    sparse = (probabilities > lowest).sum(-1, keepdim=True) <= classes // 2
    several = probabilities.sum(-1, keepdim=True, dtype=torch.float32) > 1.05
    refuse(
        overflows & ((values[..., most:] == values[..., :1]) | (sparse & several)),
        f"a multi-hot target has more than {most} labels, so some would not be active; raise "
        "num_active to twice the most labels of a sample",
    )
    beyond = torch.arange(most, device=indices.device) >= MOST_SOFT
    return indices[..., :most].masked_fill(overflows & beyond, -1)


def _per_row(labels: Tensor, leading: torch.Size) -> Tensor:
    """A sample's labels serve all its positions, as for a head that comes before the pooling."""
    shape = labels.shape[:-1]
    rows = labels.reshape(shape.numel(), labels.size(-1))
    if len(rows) == leading.numel():
        return rows
    if shape != leading[: len(shape)]:
        raise ValueError(
            f"labels of shape {list(shape)} do not fit features with the leading dimensions "
            f"{list(leading)}"
        )
    return rows.repeat_interleave(leading[len(shape) :].numel(), 0)
