"""The logits of chosen classes: `out[b, a] = x[b] · weight[active[b, a]] + bias[active[b, a]]`.

`weight` is [classes, width], or a 1×1 convolution's [classes, width, 1, 1].
"""

from typing import Any

import torch
from torch import Tensor

from lit_shift import native
from lit_shift.functional.higher_order import reference_backward
from lit_shift.functional.row_grad import Factors, RowGrad, has_row_kernels


def sparse_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    active: Tensor,
    factored_grad: bool = False,
    read_error: str = "",
) -> Tensor:
    """With `factored_grad`, the weight's gradient is a `RowGrad` that has this `read_error`."""
    if weight.is_cpu and weight.element_size() == 2 and not native.uses_cuda_kernels(x):
        # A row's gradient is summed in float32, and rounded once.
        touched, active = active.unique(return_inverse=True)
        weight, bias = weight[touched].float(), None if bias is None else bias[touched].float()
        x, factored_grad = x.float(), False
    if not (len(weight) and has_row_kernels(weight, x)):
        return sparse_linear_reference(x, weight, bias, active)
    # Without gradients, the dispatcher's round trip through Python is a large part of a call.
    op = sparse_linear_op if torch.is_grad_enabled() else _forward
    return op(x.float(), weight, bias, active, factored_grad, read_error)


def sparse_linear_reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, active: Tensor
) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        rows = torch.embedding(weight.flatten(1), active)
        out = (rows @ x.to(weight.dtype)[:, :, None]).squeeze(2)
    if bias is None:
        return out
    return (out + bias.to(torch.promote_types(bias.dtype, torch.float32))[active]).to(out.dtype)


def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    active: Tensor,
    factored_grad: bool = False,
    read_error: str = "",
) -> Tensor:
    out = x.new_empty(active.shape)
    bias = None if bias is None else bias.contiguous()
    matrix = weight.flatten(1).contiguous()
    native.kernels(x).sparse_linear(x.contiguous(), matrix, bias, active.contiguous(), out)
    return out


sparse_linear_op = torch.library.custom_op("lit_shift::sparse_linear", _forward, mutates_args=())


@sparse_linear_op.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None, active: Tensor, *options: Any) -> Tensor:
    return x.new_empty(active.shape)


@torch.library.custom_op("lit_shift::sparse_linear_grad", mutates_args=())
def sparse_linear_grad_op(
    grad: Tensor, x: Tensor, weight: Tensor, active: Tensor, of_weight: bool
) -> Tensor:
    """The dense gradient of the weight, or else of the input."""
    grad, active = grad.contiguous(), active.contiguous()
    if of_weight:
        return Factors(grad, x.contiguous(), active).dense(weight)
    dx = x.new_empty(x.shape)
    native.kernels(x).sparse_input_grad(grad, weight.flatten(1).contiguous(), active, dx)
    return dx


@sparse_linear_grad_op.register_fake
def _(grad: Tensor, x: Tensor, weight: Tensor, active: Tensor, of_weight: bool) -> Tensor:
    return weight.new_empty(weight.shape) if of_weight else x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    *tensors, ctx.factored_grad, ctx.read_error = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple:
    x, weight, bias, active = ctx.saved_tensors
    if torch.is_grad_enabled():
        inputs = (x, weight, bias, active)
        grads = reference_backward(sparse_linear_reference, inputs, grad.to(weight.dtype))
        return *grads, None, None
    want_x, want_weight, want_bias = ctx.needs_input_grad[:3]
    dx = dw = dbias = None
    if want_x:
        dx = sparse_linear_grad_op(grad, x, weight, active, False)
    if want_weight and not ctx.factored_grad:
        dw = sparse_linear_grad_op(grad, x, weight, active, True)
    elif want_weight:
        # Copies, because a loader may reuse its buffer before the optimizer steps.
        copies = (
            t.detach().clone(memory_format=torch.contiguous_format) for t in (grad, x, active)
        )
        dw = RowGrad.of(weight, Factors(*copies), ctx.read_error)
    if want_bias:
        dbias = grad.new_zeros(bias.shape).index_add_(0, active.flatten(), grad.flatten())
    return dx, dw, dbias, None, None, None


sparse_linear_op.register_autograd(_backward, setup_context=_save)
