"""Cross-entropy with `F.cross_entropy`'s arguments and mixup, from either kind of logits."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from lit_shift.wta.losses.active import (
    Active,
    all_active,
    at_classes,
    estimate_dot,
    estimate_mean,
)
from lit_shift.wta.losses.labels import class_indices, soft_labels
from lit_shift.wta.losses.margin import NEEDS_INDICES, WithMargin

if TYPE_CHECKING:
    from lit_shift.wta.head import WTAHashHead

# Sums a tensor over the processes that share a head.
Total = Callable[[Tensor], Tensor]


def check_reduction(reduction: str) -> None:
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', got {reduction!r}")


def reduced(losses: Tensor, counts: Tensor, reduction: str, total: Total) -> Tensor:
    """The `sum` of [rows, n] losses, or the sum of their columns' means by `counts`, [n]."""
    if reduction == "sum":
        return total(losses.sum())
    return (total(losses.sum(0)) / total(counts)).sum()


def in_loss_dtype(loss: Tensor, given: Tensor) -> Tensor:
    """As torch's losses: the type of what they were given, but at least float32 under autocast."""
    return loss if torch.is_autocast_enabled(given.device.type) else loss.to(given.dtype)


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


def _weighted_log_softmax(active: Active) -> Tensor:
    """Each active class's estimated log-probability, plus its log weight."""
    return (active.logits + active.log_weights).log_softmax(1)


@dataclass
class CrossEntropy:
    """Checks and holds one call's options. `leading` is the features' shape without the width."""

    classes: int
    leading: torch.Size
    weight: Tensor | None = None
    reduction: str = "none"
    smoothing: float = 0.0
    lam: float | Tensor = 1.0
    total: Total = field(default_factory=lambda: lambda value: value)

    def __post_init__(self) -> None:
        check_reduction(self.reduction)
        if not 0 <= self.smoothing <= 1:
            raise ValueError(f"label_smoothing must be from 0 to 1, got {self.smoothing}")
        if self.weight is not None and self.weight.shape != (self.classes,):
            raise ValueError(
                f"weight must have shape [{self.classes}], got {list(self.weight.shape)}"
            )
        if isinstance(self.lam, Tensor):
            self._check_shape("lam", self.lam, torch.Size())
        elif not 0 <= self.lam <= 1:
            raise ValueError(f"lam must be from 0 to 1, got {self.lam}")

    def _check_shape(self, name: str, tensor: Tensor, *also: torch.Size) -> None:
        if tensor.shape not in (self.leading, *also):
            raise ValueError(
                f"{name} must have the features' leading dimensions {list(self.leading)}, "
                f"got {list(tensor.shape)}"
            )

    def is_soft(self, target: Tensor) -> bool:
        return target.is_floating_point() and target.shape == (*self.leading, self.classes)

    def _check_mix(self, mix_target: Tensor | None) -> None:
        if mix_target is None and (isinstance(self.lam, Tensor) or self.lam != 1):
            raise ValueError("lam weighs target against mix_target, which is missing")

    def labels(self, target: Tensor, mix_target: Tensor | None, ignore_index: int) -> Tensor:
        """Checks class indices. Returns [rows, 1], or [rows, 2] under mixup; -1 is ignored."""
        self._check_mix(mix_target)
        columns = []
        for name, labels in (("target", target), ("mix_target", mix_target)):
            if labels is not None:
                columns.append(class_indices(labels, self.classes, ignore_index).reshape(-1))
                self._check_shape(name, labels)
        return torch.stack(columns, 1)

    def probabilities(self, target: Tensor, mix_target: Tensor | None) -> Tensor:
        """[rows, classes]: soft targets, mixed."""
        self._check_mix(mix_target)
        if mix_target is not None:
            if not self.is_soft(mix_target):
                raise ValueError(
                    "with a soft target, mix_target must be soft too, in the same shape"
                )
            lam = self.lam[..., None] if isinstance(self.lam, Tensor) else self.lam
            target = lam * target + (1 - lam) * mix_target
        return target.reshape(-1, self.classes)

    def estimated_nll(
        self, active: Active, labels: Tensor, has_draws: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Estimates `SoftmaxSums.nll`. Without draws, the mean covers the active classes."""
        log_probs = _weighted_log_softmax(active)
        label_nll = -log_probs.gather(1, active.positions(labels).clamp_(min=0))
        if not self.smoothing:
            return label_nll, None
        nll, weight = active.log_weights - log_probs, self.weight
        weights = () if weight is None else (weight[active.classes], weight.mean())
        return label_nll, estimate_mean(nll, active.log_weights, self.classes, has_draws, *weights)

    def soft_loss(self, active: Active, probabilities: Tensor) -> Tensor:
        """The reduced loss for soft targets."""
        nll = active.log_weights - _weighted_log_softmax(active)
        kept, spread, weight = 1 - self.smoothing, self.smoothing / self.classes, self.weight
        own = at_classes(probabilities, active.classes) * kept + spread
        if weight is None:
            total = probabilities.sum(1, dtype=nll.dtype) * kept + self.smoothing
        else:
            total = (probabilities * weight).sum(1, dtype=nll.dtype) * kept + weight.sum() * spread
            own = own * weight[active.classes]
        losses = estimate_dot(nll, own, total, active.log_weights)
        if self.reduction == "none":
            return losses.view(self.leading)
        return reduced(
            losses[:, None], losses.new_full([1], len(losses)), self.reduction, self.total
        )

    def hard_loss(self, nll: Tensor, mean_nll: Tensor | None, labels: Tensor) -> Tensor:
        """The reduced loss for class indices, from `SoftmaxSums.nll` or its estimate."""
        valid = labels >= 0
        coefficients = valid if self.weight is None else self.weight[labels] * valid
        losses = nll * coefficients
        if self.smoothing and mean_nll is not None:
            losses = losses * (1 - self.smoothing) + mean_nll[:, None] * self.smoothing
        losses = torch.where(valid, losses, 0)
        if labels.size(1) == 2:
            lam = self.lam.reshape(-1) if isinstance(self.lam, Tensor) else self.lam
            losses = torch.stack([losses[:, 0] * lam, losses[:, 1] * (1 - lam)], 1)
        if self.reduction == "none":
            return losses.sum(1).view(self.leading)
        return reduced(losses, coefficients.sum(0), self.reduction, self.total)


@torch.compiler.disable
def loss(
    head: "WTAHashHead",
    features: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    mix_target: Tensor | None = None,
    lam: float | Tensor = 1.0,
) -> Tensor:
    """Computes `F.cross_entropy` of the logits, without building them in full.

    When hashed, it estimates the softmax's normaliser without bias; see `num_sampled`.

    Of a soft target, the classes above the row's lowest value are active, up to half of
    `num_active`. Of a wider distribution, such as a teacher's, the eight likeliest are, and the
    drawn classes stand for the rest.

    Args:
        features: [..., in_features].
        target: Class indices [...], or probabilities [..., num_classes].
        weight: Of each class, as in `F.cross_entropy`.
        ignore_index: A label that counts for nothing.
        reduction: `mean`, `sum` or `none`.
        label_smoothing: The share of the target that is spread over all classes.
        mix_target: For mixup: `lam * loss(target) + (1 - lam) * loss(mix_target)`.
        lam: One number, or one for each sample.

    Returns:
        A scalar, or under `none` each sample's loss as [...].

    Raises:
        ValueError: A shape does not fit, or a label or an option is out of range. On a GPU, a
            bad label is a device-side assertion, as in torch.
        TypeError: Class indices are not integers, or the features have the wrong dtype.
    """
    x, layer, margin, classes = head.as_rows(features), head.layer, head.margin, head.num_classes
    criterion = CrossEntropy(
        classes, features.shape[:-1], weight, reduction, label_smoothing, lam, layer.total
    )
    hashed, settings = head.training and head.hashes, head.selector.settings
    if criterion.is_soft(target):
        if margin:
            raise ValueError(NEEDS_INDICES)
        probabilities = criterion.probabilities(target, mix_target)
        if hashed:
            forced, probabilities = soft_labels(probabilities, settings.active_count(1, classes))
        active = layer.active(head.selector, x, forced) if hashed else all_active(layer.dense(x))
        return in_loss_dtype(criterion.soft_loss(active, probabilities), x)
    labels = criterion.labels(target, mix_target, ignore_index)
    if hashed:
        active = layer.active(head.selector, x, labels)
        active = margin.apply_to_active(active, labels) if margin else active
        nll = criterion.estimated_nll(active, labels, bool(settings.num_sampled))
    else:
        sums = SoftmaxSums(classes, weight)
        nll = sums.nll(layer.reduce(x, labels, WithMargin(sums, margin) if margin else sums))
    return in_loss_dtype(criterion.hard_loss(*nll, labels), x)
