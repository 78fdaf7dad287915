"""Checks labels, and finds the classes that they force to be active."""

import torch
from torch import Tensor

from lit_shift.functional.checks import raise_if_any

SOFT_LABELS = 8
# Fills lists of classes, as torch's default `ignore_index` does.
PADDING = -100


def class_indices(labels: Tensor, classes: int, ignore_index: int | None) -> Tensor:
    """Checks the labels, and returns them as int64, with -1 for the ignored ones."""
    if labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool:
        raise TypeError(f"labels must be integer class indices, got {labels.dtype}")
    labels = labels.long()
    ignored = torch.zeros_like(labels).bool() if ignore_index is None else labels == ignore_index
    wrong = ((labels < 0) | (labels >= classes)) & ~ignored
    message = f"labels must be from 0 to {classes - 1}"
    message += "" if ignore_index is None else f", or ignore_index ({ignore_index})"
    raise_if_any(wrong, message, lambda: f"; got {labels[wrong][0]}")
    return labels.masked_fill(ignored, -1)


def positions_among(classes: Tensor, labels: Tensor) -> Tensor:
    """Where each label is in its row of rising `classes`, or in their only row; or -1."""
    positions = torch.searchsorted(classes.squeeze(0), labels.contiguous())
    positions.clamp_(max=classes.size(1) - 1)
    return positions.masked_fill_(
        classes.expand(len(labels), -1).gather(1, positions) != labels, -1
    )


def soft_labels(
    probabilities: Tensor, num_active: int, lowest: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The classes to force, padded with -1, and the targets [rows, classes] to use with them.

    Those above a row's lowest value are forced, if they fit in half of the active classes. Of a
    wider distribution the SOFT_LABELS likeliest are, and the draws stand for the rest. Draws would
    seldom hit a wider set of labels, so a priority sample of it takes its place, without bias.
    """
    given, classes = probabilities.detach(), probabilities.size(1)
    lowest = given.amin(1, keepdim=True) if lowest is None else lowest
    limit = max(num_active // 2, SOFT_LABELS)
    values, forced = given.topk(min(limit + 1, classes))
    forced = forced.masked_fill(values <= lowest, -1)[:, :limit].contiguous()
    overflows = values[:, limit:] > lowest
    if max(limit, num_active) >= classes or (given.is_cpu and not overflows.any()):
        return forced, probabilities
    forced[:, SOFT_LABELS:].masked_fill_(overflows, -1)
    # Unlike a teacher's distribution, a set has equal values, or few that add up to more than 1.
    sparse = (given > lowest).sum(1, keepdim=True) <= classes // 2
    sums_above_one = given.sum(1, keepdim=True, dtype=torch.float32) > 1.05
    is_set = overflows & ((values[:, limit:] == values[:, :1]) | (sparse & sums_above_one))
    if given.is_cpu and not is_set.any():
        return forced, probabilities
    excess = given - lowest
    keys, drawn = (excess / (1 - torch.rand(classes, device=given.device))).topk(limit + 1)
    drawn, weights = drawn[:, :limit], excess.gather(1, drawn[:, :limit]).maximum(keys[:, limit:])
    thinned = lowest.expand_as(given).scatter_add(1, drawn, weights.to(given.dtype))
    return torch.where(is_set, drawn, forced), torch.where(is_set, thinned, probabilities)
