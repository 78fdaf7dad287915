"""SGD on the rows that have a gradient. The others, and their momentum, stay as they are."""

from typing import NamedTuple

import torch
from torch import Tensor

from lit_shift import native
from lit_shift.functional.row_grad import Factors


class SgdOptions(NamedTuple):
    lr: float
    momentum: float
    weight_decay: float
    nesterov: bool


def sparse_sgd_reference(
    grad: Tensor, options: SgdOptions, weight: Tensor, momentum_buffer: Tensor | None, dirty: Tensor
) -> None:
    """`grad` is dense. Rows where it is not all zero are updated, and flagged in `dirty`."""
    touched = grad.any(1, keepdim=True)
    dirty |= touched[:, 0]
    step = (
        grad.add(weight, alpha=options.weight_decay).mul_(touched) if options.weight_decay else grad
    )
    if momentum_buffer is not None:
        momentum = torch.ones_like(weight[:, :1]).masked_fill_(touched, options.momentum)
        momentum_buffer.mul_(momentum).add_(step)
        step = (
            step.add(momentum_buffer, alpha=options.momentum)
            if options.nesterov
            else momentum_buffer
        )
    weight.addcmul_(step, touched.to(weight.dtype), value=-options.lr)


def sparse_sgd(
    grad: Tensor | Factors,
    options: SgdOptions,
    weight: Tensor,
    momentum_buffer: Tensor | None,
    dirty: Tensor,
) -> None:
    """The matrices are [classes, width]. From factors, the gradient is never stored."""
    if not isinstance(grad, Factors):
        sparse_sgd_reference(grad.flatten(1), options, weight, momentum_buffer, dirty)
    elif weight.is_contiguous() and (momentum_buffer is None or momentum_buffer.is_contiguous()):
        native.kernels(weight).sparse_sgd(
            *grad.operands(), *options, weight, momentum_buffer, dirty
        )
        torch.autograd.graph.increment_version(weight)
    else:
        sparse_sgd_reference(grad.dense(weight), options, weight, momentum_buffer, dirty)
