"""Cross-entropy with `F.cross_entropy`'s arguments and mixup, from either kind of logits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lit_shift.wta.labels import class_indices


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

    def labels(self, target: Tensor, mix_target: Tensor | None, ignore_index: int) -> Tensor:
        """[rows, one or two], with -1 for the ignored ones."""
        if mix_target is None and (isinstance(self.lam, Tensor) or self.lam != 1):
            raise ValueError("lam weighs target against mix_target, which is missing")
        columns = []
        for name, labels in (("target", target), ("mix_target", mix_target)):
            if labels is not None:
                columns.append(class_indices(labels, self.classes, ignore_index).reshape(-1))
                self._check_shape(name, labels)
        return torch.stack(columns, 1)

    def terms(self, logits: Tensor, active: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """`exact_loss_terms` over the active classes, which rise and include the labels."""
        surprise = -logits.log_softmax(1, torch.promote_types(logits.dtype, torch.float32))
        weighted = surprise if self.weight is None else surprise * self.weight[active]
        return surprise.gather(1, torch.searchsorted(active, labels)), weighted.mean(1)

    def reduce(self, surprise: Tensor, mean_surprise: Tensor, labels: Tensor) -> Tensor:
        counts = labels >= 0
        shares = counts if self.weight is None else self.weight[labels] * counts
        losses = surprise * shares
        if self.smoothing:
            losses = losses * (1 - self.smoothing) + mean_surprise[:, None] * self.smoothing
        losses = torch.where(counts, losses, 0)
        if labels.size(1) == 2:
            lam = self.lam.reshape(-1) if isinstance(self.lam, Tensor) else self.lam
            losses = torch.stack([losses[:, 0] * lam, losses[:, 1] * (1 - lam)], 1)
        if self.reduction == "none":
            return losses.sum(1).view(self.leading)
        return (losses.sum(0) / shares.sum(0)).sum() if self.reduction == "mean" else losses.sum()
