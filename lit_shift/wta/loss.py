"""Cross-entropy with `F.cross_entropy`'s arguments and mixup, from either kind of logits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lit_shift.wta.active import ActiveLogits, weighted_sum
from lit_shift.wta.labels import class_indices


def _log_shares(active: ActiveLogits) -> Tensor:
    """The log of each active class's part in the estimated normaliser."""
    return (active.logits + active.log_weights).log_softmax(1)


@dataclass
class CrossEntropy:
    classes: int
    leading: torch.Size
    weight: Tensor | None
    reduction: str
    smoothing: float
    lam: float | Tensor

    def __post_init__(self) -> None:
        if self.reduction not in ("none", "mean", "sum"):
            raise ValueError(f"reduction must be 'none', 'mean' or 'sum', got {self.reduction!r}")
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
        """[rows, one or two], with -1 for the ignored ones."""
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

    def terms(
        self, active: ActiveLogits, labels: Tensor, has_draws: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Estimates `exact_loss_terms`. Without draws, the mean is over the active classes."""
        log_shares = _log_shares(active)
        of_labels = -log_shares.gather(1, torch.searchsorted(active.classes, labels))
        if not self.smoothing:
            return of_labels, None
        nll = active.log_weights - log_shares
        weights = nll.new_ones(()) if self.weight is None else self.weight[active.classes]
        if not has_draws:
            return of_labels, (nll * weights).mean(1)
        total = nll.new_ones(()) if self.weight is None else self.weight.mean()
        return of_labels, weighted_sum(nll, weights / self.classes, total, active.log_weights)

    def soft(self, active: ActiveLogits, probabilities: Tensor) -> Tensor:
        nll = active.log_weights - _log_shares(active)
        shares = probabilities * (1 - self.smoothing) + self.smoothing / self.classes
        shares = shares if self.weight is None else shares * self.weight
        total = shares.sum(1, dtype=nll.dtype)
        losses = weighted_sum(nll, shares.gather(1, active.classes), total, active.log_weights)
        if self.reduction == "none":
            return losses.view(self.leading)
        return losses.mean() if self.reduction == "mean" else losses.sum()

    def reduce(self, nll: Tensor, mean_nll: Tensor | None, labels: Tensor) -> Tensor:
        counts = labels >= 0
        shares = counts if self.weight is None else self.weight[labels] * counts
        losses = nll * shares
        if self.smoothing and mean_nll is not None:
            losses = losses * (1 - self.smoothing) + mean_nll[:, None] * self.smoothing
        losses = torch.where(counts, losses, 0)
        if labels.size(1) == 2:
            lam = self.lam.reshape(-1) if isinstance(self.lam, Tensor) else self.lam
            losses = torch.stack([losses[:, 0] * lam, losses[:, 1] * (1 - lam)], 1)
        if self.reduction == "none":
            return losses.sum(1).view(self.leading)
        return (losses.sum(0) / shares.sum(0)).sum() if self.reduction == "mean" else losses.sum()
