"""A few rows of a large weight, whose gradient need not take the weight's size."""

from typing import Any

import torch
from torch import Tensor

from lit_shift import native
from lit_shift.functional.row_grad import Factors, RowGrad


def take_rows(
    weight: Tensor, classes: Tensor, factored_grad: bool = False, read_error: str = ""
) -> Tensor:
    """`weight[classes]`, of distinct classes. The options are those of `sparse_linear`."""
    if factored_grad and weight.dtype == torch.float32 and native.has_kernels(weight):
        return _TakeRows.apply(weight, classes, read_error)
    return weight.index_select(0, classes)


class _TakeRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, classes: Tensor, read_error: str) -> Tensor:
        ctx.save_for_backward(weight, classes)
        ctx.read_error = read_error
        return weight.index_select(0, classes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        weight, classes = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative
            return torch.zeros_like(weight).index_add(0, classes, grad), None, None
        rows = grad.flatten(1).contiguous()
        has_grad = torch.linalg.vector_norm(rows, 1, dim=1, keepdim=True) != 0
        factors = Factors(has_grad.float(), rows, classes[:, None])
        return RowGrad.of(weight, factors, ctx.read_error), None, None
