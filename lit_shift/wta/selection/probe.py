"""Computes a few samples densely, to see how well some active classes stand for all."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lit_shift.wta.layer import Layer
from lit_shift.wta.losses.active import Choice
from lit_shift.wta.search.restriction import ClassSet

PROBED_ROWS = 32


class Affine(NamedTuple):
    """What the logits get before the softmax."""

    scale: float | Tensor | None = None
    shift: Tensor | None = None

    def __call__(self, logits: Tensor, classes: Tensor | slice) -> Tensor:
        logits = logits.float() if self.scale is None else logits.float() * self.scale
        return logits if self.shift is None else logits + self.shift.flatten()[classes]


class RivalSums(NamedTuple):
    """Reduces to the log-sum-exp of the logits but the labels', and that of their doubles."""

    affine: Affine

    def of_range(self, logits: Tensor, first: int, labels: Tensor) -> Tensor:
        count = logits.size(1)
        logits = self.affine(logits, slice(first, first + count))
        logits.masked_fill_(ClassSet(labels).mask(first, count), -math.inf)
        most = logits.amax(1, keepdim=True).nan_to_num_(neginf=0)
        terms = logits.sub_(most).exp_()
        sums = torch.stack([terms.sum(1), terms.norm(dim=1).square()], 1)
        return sums.log() + torch.cat([most, 2 * most], 1)

    def merge(self, parts: Tensor) -> Tensor:
        return parts.logsumexp(0)


class Probe:
    """Its softmax leaves out each sample's labels.

    A distance from it is then about the relative error of the logits' gradient, under margins and
    with several labels too.
    """

    def __init__(self, layer: Layer, x: Tensor, forced: Tensor, affine: Affine) -> None:
        """It takes evenly spaced samples among those that have a label."""
        labelled, count = (forced >= 0).any(1), min(len(x), PROBED_ROWS)
        seen = (labelled | ~labelled.any()).cumsum(0)
        ranks = torch.arange(count, device=x.device) * seen[-1] // count
        self.layer, self.affine, self.rows = layer, affine, torch.searchsorted(seen, ranks + 1)
        self.x, self.labels = x[self.rows], forced[self.rows].sort().values
        self.total, self.squares = layer.reduce(self.x, self.labels, RivalSums(affine)).T

    def error(self, choice: Choice) -> Tensor:
        """The mean distance to the softmax that this draw for the batch estimates."""
        classes, log_weights, _ = choice
        if len(classes) > 1:
            classes, log_weights = classes[self.rows], log_weights[self.rows]
        is_label = ClassSet(self.labels).contains(classes.expand(len(self.x), -1))
        logits = self.affine(self.layer.sparse(self.x, classes), classes)
        logits.masked_fill_(is_label, -math.inf)
        exact, estimate = (logits - self.total[:, None]).exp(), (logits + log_weights).softmax(1)
        missed = ((self.squares - 2 * self.total).exp() - exact.square().sum(1)).clamp_(min=0)
        return ((estimate - exact).square().sum(1) + missed).sqrt().mean()
