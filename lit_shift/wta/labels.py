"""Checks labels, holds them for a head, and lines them up with its rows of features."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from lit_shift.functional.checks import raise_if_any

# A soft target that spreads over more classes than there is room for forces in this many.
SOFT_LABELS = 8
# Fills lists of classes, as torch's default `ignore_index` does.
PADDING = -100


def class_indices(labels: Tensor, classes: int, ignore_index: int) -> Tensor:
    """Checks the labels, and returns them as int64, with -1 for the ignored ones."""
    if labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool:
        raise TypeError(f"labels must be integer class indices, got {labels.dtype}")
    labels = labels.long()
    ignored = labels == ignore_index
    wrong = ((labels < 0) | (labels >= classes)) & ~ignored
    message = f"labels must be from 0 to {classes - 1}, or ignore_index ({ignore_index})"
    raise_if_any(wrong, message, lambda: f"; got {labels[wrong][0]}")
    return labels.masked_fill(ignored, -1)


def positions_among(classes: Tensor, labels: Tensor) -> Tensor:
    """Where each label is in its row of rising `classes`, which has it. Padding stays -1."""
    return torch.searchsorted(classes, labels.contiguous()).masked_fill_(labels < 0, -1)


class Targets(NamedTuple):
    """A batch's labels, in any of the forms that `lit_shift.targets` takes.

    With `capture`, a training head hands it [batch, width] features, and returns zeros in place of
    their logits. The caller then computes the loss from the features.
    """

    labels: Sequence[Tensor]
    ignore_index: int = PADDING
    capture: Callable[[Tensor], None] | None = None

    @property
    def is_soft(self) -> bool:
        return any(labels.is_floating_point() for labels in self.labels)

    def forced(
        self, leading: torch.Size, classes: int, num_active: int, device: torch.device
    ) -> Tensor:
        """[rows, any]: the classes to force in for features with these leading dimensions."""
        # Half of the active classes are left to the negatives.
        columns, limit = [], max(num_active // (2 * len(self.labels)), SOFT_LABELS)
        for labels in self.labels:
            if labels.is_floating_point():
                column = _likeliest_classes(labels.to(device), classes, limit)
            else:
                column = class_indices(labels.to(device), classes, self.ignore_index)[..., None]
            columns.append(_repeat_per_row(column, leading))
        return torch.cat(columns, 1)


class TargetScope:
    """What a head knows of the loss that its logits will enter. Others only read its attributes.

    Attributes:
        targets: The labels in force, if any.
        in_model_loss: Whether a Hugging Face model is computing a loss from its own `labels`.
    """

    def __init__(self) -> None:
        self.targets: Targets | None = None
        self.in_model_loss = False

    @contextmanager
    def using(self, targets: Targets) -> Iterator[None]:
        previous, self.targets = self.targets, targets
        try:
            yield
        finally:
            self.targets = previous

    def set_in_model_loss(self, flag: bool) -> None:
        self.in_model_loss = flag


def _likeliest_classes(probabilities: Tensor, classes: int, limit: int) -> Tensor:
    """[..., limit], padded with -1: the classes above a row's lowest value, if they fit.

    Of a distribution over more classes, it takes the SOFT_LABELS likeliest.
    """
    if probabilities.shape[-1:] != (classes,):
        raise ValueError(
            f"soft targets must have shape [..., {classes}], got {list(probabilities.shape)}; "
            "class indices must be integers"
        )
    probabilities = probabilities.detach()
    lowest = probabilities.amin(-1, keepdim=True)
    values, indices = probabilities.topk(min(limit + 1, classes))
    indices = indices.masked_fill(values <= lowest, -1)
    if limit >= classes:
        return indices
    overflows = values[..., limit:] > lowest
    # Unlike a teacher's distribution, a set of labels has equal values, or few that add up to more
    # than 1.
    sparse = (probabilities > lowest).sum(-1, keepdim=True) <= classes // 2
    sums_above_one = probabilities.sum(-1, keepdim=True, dtype=torch.float32) > 1.05
    raise_if_any(
        overflows & ((values[..., limit:] == values[..., :1]) | (sparse & sums_above_one)),
        f"a multi-hot target has more than {limit} labels, so some would not be active; raise "
        "num_active to twice the most labels of a sample",
    )
    beyond = torch.arange(limit, device=indices.device) >= SOFT_LABELS
    return indices[..., :limit].masked_fill(overflows & beyond, -1)


def _repeat_per_row(labels: Tensor, leading: torch.Size) -> Tensor:
    """[rows of features, any]. Where a head comes before the pooling, a sample has many rows."""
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
