"""Binary cross-entropy over all classes, from lists of labels, for either kind of logits."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift.wta.active import ActiveLogits
from lit_shift.wta.labels import PADDING, class_indices, positions_among
from lit_shift.wta.loss import Total, check_reduction, reduced
from lit_shift.wta.restriction import ClassSet


@dataclass
class BinaryCrossEntropy:
    """Checks and holds one call's options. `leading` is the features' shape without the width.

    As a `ClassReduction` it gives each sample's exact loss, [rows, 1].
    """

    classes: int
    leading: torch.Size
    reduction: str
    pos_weight: Tensor | float | None
    total: Total

    def __post_init__(self) -> None:
        check_reduction(self.reduction)
        weight = self.pos_weight
        if isinstance(weight, Tensor) and weight.shape not in ((), (1,), (self.classes,)):
            raise ValueError(
                f"pos_weight must be one number or have shape [{self.classes}], "
                f"got {list(weight.shape)}"
            )

    def labels(self, labels: Tensor, device: torch.device) -> Tensor:
        """Checks the lists. Returns them as [rows, at least 1], padded with -1."""
        if not isinstance(labels, Tensor):
            raise TypeError(
                f"labels must be a tensor padded with -100, got {type(labels).__name__}"
            )
        lists = class_indices(labels.to(device), self.classes, PADDING)
        if not labels.dim() or labels.shape[:-1] != self.leading:
            shape = ", ".join(map(str, (*self.leading, "n")))
            raise ValueError(f"labels must have shape [{shape}], got {list(labels.shape)}")
        lists = lists.reshape(self.leading.numel(), labels.size(-1))
        return F.pad(lists, (0, 0 if lists.size(1) else 1), value=-1).contiguous()

    def _terms(self, logits: Tensor, is_label: Tensor, classes: Tensor | slice) -> Tensor:
        terms, weight = -F.logsigmoid(torch.where(is_label, logits, -logits)), self.pos_weight
        if weight is None:
            return terms
        if isinstance(weight, Tensor):
            weight = weight.to(logits.device).expand(self.classes)[classes]
        return torch.where(is_label, terms * weight, terms)

    def estimate(self, active: ActiveLogits, labels: Tensor) -> Tensor:
        """Each sample's loss, from active classes that include its labels."""
        logits, classes, log_weights = active
        positions = positions_among(classes, labels)
        is_label = ClassSet(positions).mask(0, classes.size(1))
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return (self._terms(logits, is_label, classes) * log_weights.exp()).sum(1)

    def of_range(self, logits: Tensor, first: int, labels: Tensor) -> Tensor:
        count = logits.size(1)
        is_label = ClassSet(labels).mask(first, count)
        return self._terms(logits, is_label, slice(first, first + count)).sum(1, keepdim=True)

    def merge(self, parts: Tensor) -> Tensor:
        return parts.sum(0)

    def reduce(self, losses: Tensor) -> Tensor:
        if self.reduction == "none":
            return losses.view(self.leading)
        terms = losses.new_full([1], len(losses) * self.classes)
        return reduced(losses[:, None], terms, self.reduction, self.total)
