"""The stem as one op: 3×3 convolution with padding 1, batch-norm and ReLU.

The kernels give the parameters' gradients. Training never needs the image's, so an image that
asks for one gets it from the reference.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift import native
from lit_shift.functional import batch_norm as bn
from lit_shift.functional.higher_order import reference_backward
from lit_shift.functional.shift_conv import strided_size


def stem_reference(
    x: Tensor,
    weight: Tensor,
    gamma: Tensor,
    beta: Tensor,
    running_stats: Tensor | None,
    stride: int,
    eps: float,
) -> Tensor:
    y = F.conv2d(x, weight.to(x.dtype), stride=stride, padding=1)
    return bn.batch_norm_reference(y, gamma, beta, running_stats, eps).relu()


def _allocate(*inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    x, weight, _, _, running_stats, stride, _ = inputs
    out = x.new_empty(x.size(0), weight.size(0), *strided_size(x, stride))
    saved = bn.allocate_saved(x, weight, 1, out.shape[2:], running_stats)
    return out, bn.allocate_stats(weight, running_stats), saved


@torch.library.custom_op("lit_shift::stem", mutates_args=())
def stem_op(
    x: Tensor,
    weight: Tensor,
    gamma: Tensor,
    beta: Tensor,
    running_stats: Tensor | None,
    stride: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, batch-norm's statistics, and what is saved for the backward pass."""
    out, stats, saved = _allocate(x, weight, gamma, beta, running_stats, stride, eps)
    native.kernels(x).stem(
        x.contiguous(),
        *bn.as_float32(weight, gamma, beta),
        stride=stride,
        use_batch_stats=running_stats is None,
        eps=eps,
        stats=stats,
        saved=saved,
        out=out,
        tf32=native.allows_tf32(),
    )
    return out, stats, saved


stem_op.register_fake(_allocate)


@torch.library.custom_op("lit_shift::stem_grad", mutates_args=())
def stem_grad_op(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    gamma: Tensor,
    beta: Tensor,
    out: Tensor,
    stats: Tensor,
    saved: Tensor,
    use_batch_stats: bool,
    stride: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the weight, gamma and beta."""
    parameters = weight, gamma, beta
    dweight, dgamma, dbeta = grads = bn.allocate_grads(*parameters, dtype=torch.float32)
    native.kernels(x).stem_grad(
        grad.contiguous(),
        x.contiguous(),
        *bn.as_float32(*parameters),
        stride=stride,
        use_batch_stats=use_batch_stats,
        eps=eps,
        stats=stats.contiguous(),
        saved=saved.contiguous(),
        out=out.contiguous(),
        dweight=dweight,
        dgamma=dgamma,
        dbeta=dbeta,
        tf32=native.allows_tf32(),
    )
    dweight, dgamma, dbeta = bn.cast_each(grads, [p.dtype for p in parameters])
    return dweight, dgamma, dbeta


@stem_grad_op.register_fake
def _(grad: Tensor, x: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor, *rest: Any) -> tuple:
    return tuple(bn.allocate_grads(weight, gamma, beta))


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    x, weight, gamma, beta, running_stats, ctx.stride, ctx.eps = inputs
    out, stats, saved = output
    ctx.use_batch_stats = running_stats is None
    ctx.save_for_backward(x, weight, gamma, beta, out, stats, saved)
    ctx.mark_non_differentiable(stats, saved)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple:
    if grad is None:
        return (None,) * 7
    *inputs, out, stats, saved = ctx.saved_tensors
    if torch.is_grad_enabled() or ctx.needs_input_grad[0]:
        inputs += [None if ctx.use_batch_stats else stats, ctx.stride, ctx.eps]
        return reference_backward(stem_reference, inputs, grad)
    grads = stem_grad_op(grad, *inputs, out, stats, saved, ctx.use_batch_stats, ctx.stride, ctx.eps)
    return None, *grads, None, None, None


stem_op.register_autograd(_backward, setup_context=_save)
