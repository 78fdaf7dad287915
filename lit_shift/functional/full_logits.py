"""Turns the active classes' logits into a full row, in which the other classes share one value.

If some classes were drawn, each stands for `weight - 1` inactive ones. The shared value then gives
the row the estimated normaliser, and a drawn class takes its gradient `weight` times. That is the
chain rule for the normaliser, and it is also right for a loss that has a gradient at every class,
as label smoothing has. Without draws the shared value is low.

Either way, what is left of the inactive classes' gradient is dealt out, so that the row's sum is
kept. Dropping it would drive the active classes down for ever under label smoothing.
"""

import math
from typing import Any

import torch
from torch import Tensor

from lit_shift.functional.checks import raise_if_any

# Without draws, the inactive classes together have e^-MARGIN of the least likely active class's
# probability.
MARGIN = 10.0
INACTIVE_TARGET = (
    "the loss favours a class that the hashed head was not shown. Give it the labels that the loss "
    "uses: both labels or the soft targets under mixup, and the shifted labels of a language model"
)


def tail_shares(tail_counts: Tensor) -> Tensor:
    """Each active class's share of the inactive ones, from how many of them it stands for.

    The shares are even if none was drawn.
    """
    tail_counts = tail_counts + 1e-20
    return tail_counts / tail_counts.sum(1, keepdim=True)


class _FullLogits(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        active: Tensor,
        log_weights: Tensor,
        classes: int,
        check_targets: bool,
    ) -> Tensor:
        # A class that its bias masks with -inf must not take the others' value with it.
        lowest = logits.masked_fill(logits.isneginf(), math.inf).amin(1, keepdim=True)
        floor = (lowest - MARGIN - math.log(classes)).nan_to_num(math.nan, posinf=0)
        tail_counts, others = log_weights.expm1(), max(classes - active.size(1), 1)
        estimate = (logits + tail_counts.log()).logsumexp(1, keepdim=True) - math.log(others)
        shared = torch.where(estimate.isfinite(), estimate, floor).to(logits.dtype)
        # In 16 bits, rounding the shared value changes how much the drawn classes stand for.
        ctx.save_for_backward(active, tail_counts * (shared - estimate).nan_to_num(0, 0, 0).exp())
        ctx.check_targets = check_targets
        return shared.expand(-1, classes).scatter(1, active, logits)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        active, tail_counts = ctx.saved_tensors
        own, rest = grad.gather(1, active), grad.scatter(1, active, 0)
        others = grad.size(1) - active.size(1)
        total = rest.sum(1, keepdim=True, dtype=torch.promote_types(grad.dtype, torch.float32))
        if ctx.check_targets and others and len(grad):
            # Equal logits get equal gradients, unless one of them is a target.
            excess = (total / others).clamp(max=0) - rest.amin(1, keepdim=True)
            raise_if_any(
                excess > 0.02 * own.abs().max() + 0.02 * total.abs() / others, INACTIVE_TARGET
            )
        for_others = own * tail_counts
        left = total - for_others.sum(1, keepdim=True)
        return (own + for_others + left * tail_shares(tail_counts)).to(own.dtype), *[None] * 4


def full_logits(
    logits: Tensor, active: Tensor, log_weights: Tensor, classes: int, check_targets: bool
) -> Tensor:
    """With `check_targets`, the backward pass raises if the loss's target is an inactive class."""
    return _FullLogits.apply(logits, active, log_weights, classes, check_targets)
