"""Mixup and CutMix, which blend each training image and its label with its neighbour's."""

from typing import Any

import torch
from torch import nn
from torchvision.transforms import v2

from lit_shift._errors import InputError
from lit_shift.wta.head import heads_in
from lit_shift.wta.losses.labels import PADDING, class_indices


class Mixing:
    """With both alphas above zero, each batch gets one of the two, at even odds.

    It draws from torch's global stream, which a checkpoint keeps.
    """

    def __init__(self, mixup_alpha: float, cutmix_alpha: float) -> None:
        alphas = {v2.MixUp: mixup_alpha, v2.CutMix: cutmix_alpha}
        self.methods = [kind(alpha=float(alpha)) for kind, alpha in alphas.items() if alpha]

    def check(self, model: nn.Module) -> None:
        if self.methods and any(head.margin for head in heads_in(model).values()):
            raise InputError(
                "a cosine head's margins take no mixed labels; set mixup_alpha and cutmix_alpha "
                "to 0, or else arc_margin and cos_margin"
            )

    def __call__(self, batch: Any, model: Any) -> Any:
        if not self.methods:
            return batch
        images, labels, *rest = batch
        if images.dim() != 4:
            raise InputError(
                "mixup_alpha and cutmix_alpha are for images, and the batch has shape "
                f"{list(images.shape)}"
            )
        if not labels.is_floating_point():
            indices = class_indices(labels, model.num_classes, PADDING)[:, None]
            rows = labels.new_zeros(len(labels), model.num_classes, dtype=torch.float32)
            labels = rows.scatter_(1, indices.clamp(min=0), (indices >= 0).float())
        method = self.methods[int(torch.randint(len(self.methods), ()))]
        return [*method(images, labels), *rest]
