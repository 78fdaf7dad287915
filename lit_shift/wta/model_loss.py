"""The hashed cross-entropy of a whole model, by the cheapest route that its heads allow."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_shift.wta.head import heads_in
from lit_shift.wta.labels import Targets
from lit_shift.wta.targets import using_targets


def hashed_cross_entropy(
    model: nn.Module, inputs: Tensor, labels: Tensor, label_smoothing: float
) -> Tensor:
    """Runs the model once, and returns each sample's loss.

    A lone head that gets one row for each sample makes the model's logits, so its features go to
    `head.loss`, and no full logits are built. Unlike timm's `pre_logits`, that finds the features
    wherever the head sits. Other models average or pool their heads' logits, and need them in full.
    """
    heads = list(heads_in(model, required=True).values())
    features: list[Tensor] = []
    capture = features.append if len(heads) == 1 else None
    with using_targets(heads, Targets([labels], capture=capture)):
        logits = model(inputs)
    if features:
        return heads[0].loss(features[0], labels, reduction="none", label_smoothing=label_smoothing)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits, labels, reduction="none", label_smoothing=label_smoothing)
