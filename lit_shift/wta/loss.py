"""Cross-entropy with `F.cross_entropy`'s arguments and mixup, from either kind of logits."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lit_shift.wta.active import ActiveLogits, estimate_dot
from lit_shift.wta.labels import class_indices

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


def _weighted_log_softmax(active: ActiveLogits) -> Tensor:
    """Each active class's estimated log-probability, plus its log weight."""
    return (active.logits + active.log_weights).log_softmax(1)


@dataclass
class CrossEntropy:
    """Checks and holds one call's options. `leading` is the features' shape without the width."""

    classes: int
    leading: torch.Size
    weight: Tensor | None
    reduction: str
    smoothing: float
    lam: float | Tensor
    total: Total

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
        self, active: ActiveLogits, labels: Tensor, has_draws: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Estimates `SoftmaxSums.nll`. Without draws, the mean covers the active classes."""
        log_probs = _weighted_log_softmax(active)
        label_nll = -log_probs.gather(1, torch.searchsorted(active.classes, labels))
        if not self.smoothing:
            return label_nll, None
        nll = active.log_weights - log_probs
        weights = nll.new_ones(()) if self.weight is None else self.weight[active.classes]
        if not has_draws:
            return label_nll, (nll * weights).mean(1)
        total = nll.new_ones(()) if self.weight is None else self.weight.mean()
        return label_nll, estimate_dot(nll, weights / self.classes, total, active.log_weights)

    def soft_loss(self, active: ActiveLogits, probabilities: Tensor) -> Tensor:
        """The reduced loss for soft targets."""
        nll = active.log_weights - _weighted_log_softmax(active)
        coefficients = probabilities * (1 - self.smoothing) + self.smoothing / self.classes
        coefficients = coefficients if self.weight is None else coefficients * self.weight
        total = coefficients.sum(1, dtype=nll.dtype)
        losses = estimate_dot(
            nll, coefficients.gather(1, active.classes), total, active.log_weights
        )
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
