"""AdamW on the rows that have a gradient. The others, and their moments, stay as they are.

A row that was skipped first catches up with what AdamW does under a gradient of zero: it decays,
its moments fade, and it moves on as far as its first moment would have carried it. Those steps are
taken at once, at today's rate, and with the second moment and the bias corrections of their first.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lit_shift import native
from lit_shift.functional.row_grad import Factors


class Adam(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float


class Moments(NamedTuple):
    exp_avg: Tensor  # [classes, width]
    exp_avg_sq: Tensor
    step: Tensor  # one float32, which counts this step too
    last_steps: Tensor  # float32, [classes]: at which each row was last updated, or 0


def sparse_adamw_reference(
    grad: Tensor, rule: Adam, weight: Tensor, moments: Moments, dirty: Tensor
) -> None:
    """`grad` is dense. Rows where it is not all zero are updated, and flagged in `dirty`."""
    lr, beta1, beta2, eps, decay = rule
    touched = grad.any(1, keepdim=True)
    now, last = moments.step.double(), moments.last_steps.double()[:, None]
    gap = (now - last).clamp(min=1)
    factors = (
        torch.where(gap > 1, max(1 - lr * decay, 0) ** gap, 1 - lr * decay),
        lr * beta1 / (1 - beta1) * (1 - beta1 ** (gap - 1)) / (1 - beta1 ** (last + 1)),
        (beta2 / (1 - beta2 ** (last + 1))).sqrt(),
        beta1**gap,
        beta2**gap,
        lr / (1 - beta1**now),
        (1 - beta2**now).rsqrt(),
    )
    dtype = torch.promote_types(weight.dtype, torch.float32)
    keep, coast, old_correction, fade1, fade2, rate, correction = (f.to(dtype) for f in factors)
    g, w, m, v = (t.to(dtype) for t in (grad, weight, moments.exp_avg, moments.exp_avg_sq))
    coasted = coast * m / (v.sqrt() * old_correction + eps)
    w = keep * w - coasted.masked_fill_((gap == 1) | (v == 0), 0)
    m, v = fade1 * m + (1 - beta1) * g, fade2 * v + (1 - beta2) * g * g
    w -= rate * m / (v.sqrt() * correction + eps)
    for old, new in ((weight, w), (moments.exp_avg, m), (moments.exp_avg_sq, v)):
        old.copy_(torch.where(touched, new, old))
    moments.last_steps.copy_(torch.where(touched, now, last)[:, 0])
    dirty |= touched[:, 0]


def sparse_adamw(
    grad: Tensor | Factors, rule: Adam, weight: Tensor, moments: Moments, dirty: Tensor
) -> None:
    """`weight` is [classes, width]. From factors, the gradient is never stored."""
    if not isinstance(grad, Factors):
        sparse_adamw_reference(grad.flatten(1), rule, weight, moments, dirty)
    elif all(tensor.is_contiguous() for tensor in (weight, *moments)):
        native.kernels(weight).sparse_adamw(*grad.operands(), *rule, weight, *moments, dirty)
        torch.autograd.graph.increment_version(weight)
    else:
        sparse_adamw_reference(grad.dense(weight), rule, weight, moments, dirty)
