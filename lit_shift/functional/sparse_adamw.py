"""AdamW on the rows that have a gradient. The others, and their moments, stay as they are.

A row that was skipped first catches up with what AdamW does under a gradient of zero: it decays,
its moments fade, and it moves on as far as its first moment would have carried it. Those steps are
taken at once, at today's rate, and with the second moment and the bias corrections of their first.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lit_shift.functional.row_grad import Factors, update_rows
from lit_shift.functional.widest import widest


class AdamWOptions(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float


class AdamWState(NamedTuple):
    exp_avg: Tensor  # [classes, width]
    exp_avg_sq: Tensor
    step: Tensor  # one float32, which counts this step too
    last_steps: Tensor  # float32, [classes]: at which each row was last updated, or 0


def sparse_adamw_reference(
    grad: Tensor, options: AdamWOptions, weight: Tensor, state: AdamWState, dirty: Tensor
) -> None:
    """`grad` is dense. Rows where it is not all zero are updated, and flagged in `dirty`."""
    lr, beta1, beta2, eps, weight_decay = options
    touched = grad.any(1, keepdim=True)
    now, last = state.step.to(widest(grad)), state.last_steps.to(widest(grad))[:, None]
    gap = (now - last).clamp(min=1)
    dtype = torch.promote_types(weight.dtype, torch.float32)
    shrink = 1 - lr * weight_decay
    # These have the names of `AdamWRow` in ops/wta_shapes.h.
    decay_factor = torch.where(gap > 1, max(shrink, 0) ** gap, shrink).to(dtype)
    momentum_left = beta1 / (1 - beta1) * (1 - beta1 ** (gap - 1))
    skipped_lr = (lr * momentum_left / (1 - beta1 ** (last + 1))).to(dtype)
    skipped_correction2 = (beta2 / (1 - beta2 ** (last + 1))).sqrt().to(dtype)
    beta1_power, beta2_power = (beta1**gap).to(dtype), (beta2**gap).to(dtype)
    step_size, correction2 = (lr / (1 - beta1**now)).to(dtype), (1 - beta2**now).rsqrt().to(dtype)
    g, w, m, v = (t.to(dtype) for t in (grad, weight, state.exp_avg, state.exp_avg_sq))
    skipped_steps = skipped_lr * m / (v.sqrt() * skipped_correction2 + eps)
    w = decay_factor * w - skipped_steps.masked_fill_((gap == 1) | (v == 0), 0)
    m, v = beta1_power * m + (1 - beta1) * g, beta2_power * v + (1 - beta2) * g * g
    w -= step_size * m / (v.sqrt() * correction2 + eps)
    for old, new in ((weight, w), (state.exp_avg, m), (state.exp_avg_sq, v)):
        old.copy_(torch.where(touched, new, old))
    state.last_steps.copy_(torch.where(touched, now, last)[:, 0])
    dirty |= touched[:, 0]


def sparse_adamw(
    grad: Tensor | Factors, options: AdamWOptions, weight: Tensor, state: AdamWState, dirty: Tensor
) -> None:
    update_rows("sparse_adamw", sparse_adamw_reference, grad, options, weight, state, dirty)
