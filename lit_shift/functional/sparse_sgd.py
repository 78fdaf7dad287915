"""SGD on the rows that have a gradient. The others, and their momentum, stay as they are."""

from typing import NamedTuple

import torch
from torch import Tensor

from lit_shift import native
from lit_shift.functional.row_grad import Factors


class Descent(NamedTuple):
    lr: float
    momentum: float
    weight_decay: float
    nesterov: bool


def sparse_sgd_reference(
    grad: Tensor, rule: Descent, weight: Tensor, velocity: Tensor | None, dirty: Tensor
) -> None:
    """`grad` is dense. Rows where it is not all zero are updated, and flagged in `dirty`."""
    touched = grad.any(1, keepdim=True)
    dirty |= touched[:, 0]
    step = grad.add(weight, alpha=rule.weight_decay).mul_(touched) if rule.weight_decay else grad
    if velocity is not None:
        velocity.mul_(torch.ones_like(weight[:, :1]).masked_fill_(touched, rule.momentum)).add_(
            step
        )
        step = step.add(velocity, alpha=rule.momentum) if rule.nesterov else velocity
    weight.addcmul_(step, touched.to(weight.dtype), value=-rule.lr)


def sparse_sgd(
    grad: Tensor | Factors, rule: Descent, weight: Tensor, velocity: Tensor | None, dirty: Tensor
) -> None:
    """`weight` and `velocity` are [classes, width]. From factors, the gradient is never stored."""
    if not isinstance(grad, Factors):
        sparse_sgd_reference(grad.flatten(1), rule, weight, velocity, dirty)
    elif weight.is_contiguous() and (velocity is None or velocity.is_contiguous()):
        native.kernels(weight).sparse_sgd(*grad.operands(), *rule, weight, velocity, dirty)
        torch.autograd.graph.increment_version(weight)
    else:
        sparse_sgd_reference(grad.dense(weight), rule, weight, velocity, dirty)
