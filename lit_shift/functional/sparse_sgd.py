"""SGD on the rows that have a gradient. The others, and their momentum, stay as they are.

A row that was skipped first takes those steps as SGD does under a gradient of zero, at today's
rate. Each is the same linear map of a weight and its momentum, so a power of it takes them all.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lit_shift.functional.row_grad import Factors, update_rows
from lit_shift.functional.widest import widest

GAP_BITS = 24  # float32 counts no further


class SgdOptions(NamedTuple):
    lr: float
    momentum: float
    weight_decay: float
    nesterov: bool


class SgdState(NamedTuple):
    momentum_buffer: Tensor | None  # [classes, width]
    step: Tensor  # one float32, which counts this step too
    last_steps: Tensor  # float32, [classes]: at which each row was last updated, or 0


def _skipped_steps(options: SgdOptions, counts: Tensor, dtype: torch.dtype) -> Tensor:
    """[classes, 2, 2]: what so many steps add to a weight and its momentum, per unit of each."""
    lr, momentum, decay, nesterov = options
    of_both = (decay + momentum * decay, momentum**2) if nesterov else (decay, momentum)
    one = [-lr * of_both[0], -lr * of_both[1], decay, momentum - 1]
    change = torch.stack([counts.new_full((), each, dtype=dtype) for each in one]).view(2, 2)
    total = change.new_zeros(len(counts), 2, 2)
    for bit in range(int(counts.max()).bit_length() if counts.is_cpu else GAP_BITS):
        total = total.where(counts[:, None, None] >> bit & 1 == 0, total + change + total @ change)
        change = 2 * change + change @ change
    return total


def sparse_sgd_reference(
    grad: Tensor, options: SgdOptions, weight: Tensor, state: SgdState, dirty: Tensor
) -> None:
    """`grad` is dense. Rows where it is not all zero are updated, and flagged in `dirty`."""
    (lr, momentum, decay, nesterov), buffer = options, state.momentum_buffer
    touched, dtype = grad.any(1, keepdim=True), torch.promote_types(weight.dtype, torch.float32)
    counts = (state.step - state.last_steps - 1).long().clamp_(min=0)
    (ww, wm), (mw, mm) = (
        _skipped_steps(options, counts, widest(grad)).to(dtype).movedim(0, 2)[..., None]
    )
    w, m = weight.to(dtype), 0 if buffer is None else buffer.to(dtype)
    w, m = w + (ww * w + wm * m), m + (mw * w + mm * m)
    step = grad + decay * w
    m = momentum * m + step
    weight.copy_(torch.where(touched, w - lr * (step + momentum * m if nesterov else m), weight))
    if buffer is not None:
        buffer.copy_(torch.where(touched, m, buffer))
    state.last_steps.copy_(torch.where(touched[:, 0], state.step, state.last_steps))
    dirty |= touched[:, 0]


def sparse_sgd(
    grad: Tensor | Factors, options: SgdOptions, weight: Tensor, state: SgdState, dirty: Tensor
) -> None:
    update_rows("sparse_sgd", sparse_sgd_reference, grad, options, weight, state, dirty)
