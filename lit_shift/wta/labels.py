"""Checks labels, and lines them up with a head's rows of features."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lit_shift.functional.checks import refuse

# A soft target forces in at most this many classes.
MOST_SOFT = 8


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

    def forced(self, leading: torch.Size, classes: int, device: torch.device) -> Tensor:
        """[rows, any]: the classes to force in for features with these leading dimensions."""
        columns = []
        for labels in self.labels:
            if labels.is_floating_point():
                own = _likeliest(labels.to(device), classes)
            else:
                own = class_indices(labels.to(device), classes, self.ignore_index)[..., None]
            columns.append(_per_row(own, leading))
        return torch.cat(columns, 1)


def _likeliest(probabilities: Tensor, classes: int) -> Tensor:
    if probabilities.shape[-1:] != (classes,):
        raise ValueError(
            f"soft targets must have shape [..., {classes}], got {list(probabilities.shape)}; "
            "class indices must be integers"
        )
    values, indices = probabilities.topk(min(MOST_SOFT, classes))
    return indices.masked_fill(values <= probabilities.amin(-1, keepdim=True), -1)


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
