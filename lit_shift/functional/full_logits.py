"""Turns the active classes' logits into a full row.

The other classes share one low value, which moves with the active ones: its gradient is dealt out
evenly to them. So label smoothing spreads over the active classes. A constant would instead leave
their gradients with a positive sum, and drive them down for ever.
"""

import math
from typing import Any

import torch
from torch import Tensor

from lit_shift.functional.checks import refuse

# Together, the inactive classes have e^-MARGIN of the least likely active class's probability.
MARGIN = 10.0
MISSED = (
    "the loss favours a class that the hashed head was not shown. Give it the labels that the loss "
    "uses: both labels or the soft targets under mixup, and the shifted labels of a language model"
)


class _FullLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, active: Tensor, classes: int, guard: bool) -> Tensor:
        ctx.save_for_backward(active)
        ctx.guard = guard
        # A class that its bias masks with -inf must not take the others' value with it.
        least = logits.masked_fill(logits.isneginf(), math.inf).amin(1, keepdim=True)
        floor = (least - MARGIN - math.log(classes)).nan_to_num(math.nan, posinf=0)
        return floor.expand(-1, classes).scatter(1, active, logits)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        (active,) = ctx.saved_tensors
        own, rest = grad.gather(1, active), grad.scatter(1, active, 0)
        count, others = active.size(1), grad.size(1) - active.size(1)
        total = rest.sum(1, keepdim=True, dtype=torch.promote_types(grad.dtype, torch.float32))
        if ctx.guard and others and len(grad):
            # Equal logits get equal gradients, unless one of them is a target.
            pull = (total / others).clamp(max=0) - rest.amin(1, keepdim=True)
            refuse(pull > 0.02 * own.abs().max() + 0.02 * total.abs() / others, MISSED)
        return own + (total / count).to(own.dtype), None, None, None


def full_logits(logits: Tensor, active: Tensor, classes: int, guard: bool) -> Tensor:
    """With `guard`, a loss whose target is an inactive class is an error in the backward pass."""
    return _FullLogits.apply(logits, active, classes, guard)
