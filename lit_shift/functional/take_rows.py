"""A few rows of a large weight, whose gradient need not take the weight's size."""

from typing import Any

import torch
from torch import Tensor

from lit_shift.functional.row_grad import Factors, RowGrad, has_row_kernels


def sums_in_full_precision(weight: Tensor) -> bool:
    """Whether a class may repeat in `take_rows`: a 16-bit sum of its gradients stops growing."""
    return weight.element_size() > 2 or has_row_kernels(weight)


def take_rows(
    weight: Tensor, classes: Tensor, factored_grad: bool = False, read_error: str = ""
) -> Tensor:
    """`weight[classes]`. The options are those of `sparse_linear`."""
    if has_row_kernels(weight):
        return _TakeRows.apply(weight, classes, factored_grad, read_error)
    return weight.index_select(0, classes)


class _TakeRows(torch.autograd.Function):
    """The gradients of a class that repeats are summed in float32, in a fixed order."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, classes: Tensor, factored: bool, read_error: str
    ) -> Tensor:
        ctx.save_for_backward(weight, classes)
        ctx.factored, ctx.read_error = factored, read_error
        return weight.index_select(0, classes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        weight, classes = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative
            return torch.zeros_like(weight).index_add(0, classes, grad), None, None, None
        factors = Factors.of_rows(grad, classes)
        factored = RowGrad.of(weight, factors, ctx.read_error)
        return factored if ctx.factored else factors.dense(weight), None, None, None
