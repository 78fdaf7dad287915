"""Binary cross-entropy over all classes, from lists of labels, for either kind of logits."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift.wta.losses.active import Active
from lit_shift.wta.losses.labels import PADDING, class_indices
from lit_shift.wta.losses.softmax import Total, check_reduction, in_loss_dtype, reduced
from lit_shift.wta.search.restriction import ClassSet

if TYPE_CHECKING:
    from lit_shift.wta.head import WTAHashHead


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

    def estimate(self, active: Active, labels: Tensor) -> Tensor:
        """Each sample's loss, from active classes that include its labels."""
        logits = active.logits.to(torch.promote_types(active.logits.dtype, torch.float32))
        is_label = ClassSet(active.positions(labels)).mask(0, logits.size(1))
        return (self._terms(logits, is_label, active.classes) * active.log_weights.exp()).sum(1)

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


@torch.compiler.disable
def multilabel_loss(
    head: "WTAHashHead",
    features: Tensor,
    labels: Tensor,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | float | None = None,
) -> Tensor:
    """Computes `F.binary_cross_entropy_with_logits` over all classes, from lists of labels.

    When hashed, every label is active, and the loss and its gradients are estimated without
    bias, unless `num_sampled` is 0.

    Among many classes, the gradients of `mean` fall below Adam's `eps`, so divide the `sum` by the
    batch instead. Pad to the batch's longest list and no further, since lists wider than half of
    `num_active` add active classes for every sample.

    Args:
        features: [..., in_features].
        labels: Each sample's classes as [..., n], padded with -100. A sample may have none,
            and a repeated class counts once.
        reduction: `mean` is over the samples and all classes, and so is `sum`. `none` sums
            over the classes alone.
        pos_weight: Of a label's term: one number, or one for each class.

    Returns:
        A scalar, or under `none` each sample's loss as [...].

    Raises:
        ValueError: A shape does not fit, or a label or an option is out of range.
        TypeError: `labels` is not an integer tensor, or the features have the wrong dtype.
    """
    x, layer, leading = head.as_rows(features), head.layer, features.shape[:-1]
    criterion = BinaryCrossEntropy(head.num_classes, leading, reduction, pos_weight, layer.total)
    lists = criterion.labels(labels, x.device)
    if head.training and head.hashes:
        losses = criterion.estimate(layer.active(head.selector, x, lists), lists)
    else:
        losses = layer.reduce(x, lists, criterion)[:, 0]
    return in_loss_dtype(criterion.reduce(losses), x)
