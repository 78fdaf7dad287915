"""Divides a model's head between the kernels and a copy of its own modules."""

import copy
from typing import Any

import torch
from timm.layers import ClassifierHead
from torch import Tensor, nn

from lit_shift.compiler.folding import FoldedNetwork
from lit_shift.compiler.forking import ForkGuard
from lit_shift.models.fusion import is_unmodified
from lit_shift.wta import WTAHashHead
from lit_shift.wta.head import heads_in


def _averages(head: Any) -> bool:
    """Whether the head is its classifier on each channel's mean."""
    return (
        is_unmodified(head, ClassifierHead)
        and all(is_unmodified(m, type(m)) for m in head.modules() if m is not head.fc)
        and head.global_pool.pool_type == "avg"
        and isinstance(head.global_pool.flatten, nn.Flatten)
        and type(head.drop) is nn.Dropout
    )


def _is_dense(fc: Any) -> bool:
    return is_unmodified(fc, WTAHashHead) or is_unmodified(fc, nn.Linear)


class Head:
    """The kernels give the last map, its means if `averages`, or `classifier` of those.

    `rest` is what they do not cover. This is no module, which hides it from .to() and state dicts.
    """

    def __init__(self, head: Any, network: FoldedNetwork) -> None:
        self.channels = self.width = network.width
        self.reduction = 2 ** sum(
            conv.stride - 1 for conv in (network.stem, *(block.conv2 for block in network.blocks))
        )
        self.averages, self.guard = _averages(head), ForkGuard()
        rest = copy.deepcopy(head.fc if self.averages else head)
        rest = rest.float().eval().requires_grad_(False)
        for each in heads_in(rest).values():
            each.configure(exact_eval=True)  # lazy logits would be computed outside the lock
        self.classifier: tuple[Tensor | None, Tensor | None] = (None, None)
        self.rest: nn.Module | None = None
        if self.averages and _is_dense(rest):
            self.classifier, self.width = (rest.weight.contiguous(), rest.bias), len(rest.weight)
        elif not is_unmodified(rest, nn.Identity):
            self.rest = rest

    def new_output(self, images: Tensor) -> Tensor:
        """For what the kernels make of these float32 images."""
        size = () if self.averages else (-(-side // self.reduction) for side in images.shape[2:])
        return images.new_empty(images.size(0), self.width, *size)

    def finish(self, out: Tensor) -> Tensor:
        if self.rest is None:
            return out
        # A user's module may keep state, so calls take turns.
        with self.guard.lock, torch.autocast(out.device.type, enabled=False):
            return self.rest(out)
