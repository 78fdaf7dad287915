"""The stem as one op: 3×3 convolution with padding 1, batch-norm and ReLU.

The kernels give the parameters' gradients. Training never needs the image's, so an image that
asks for one gets it from the reference.
"""

from collections.abc import Sequence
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
    stats: Tensor | None,
    stride: int,
    eps: float,
) -> Tensor:
    y = F.conv2d(x, weight.to(x.dtype), stride=stride, padding=1)
    return bn.batch_norm_reference(y, gamma, beta, stats, eps).relu()


def _allocate(*inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    x, weight, _, _, stats, stride, _ = inputs
    out = x.new_empty(x.size(0), weight.size(0), *strided_size(x, stride))
    return out, bn.stats_for(weight, stats), bn.room_for_memo(x, weight, 1, out.shape[2:], stats)


@torch.library.custom_op("lit_shift::stem", mutates_args=())
def stem_op(
    x: Tensor,
    weight: Tensor,
    gamma: Tensor,
    beta: Tensor,
    stats: Tensor | None,
    stride: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, batch-norm's statistics, and a memo for the gradient."""
    results = _allocate(x, weight, gamma, beta, stats, stride, eps)
    layer, tf32 = [*bn.widened(weight, gamma, beta), *results[1:]], native.allows_tf32()
    native.kernels(x).stem(x.contiguous(), layer, stride, stats is None, eps, results[0], tf32)
    return results


stem_op.register_fake(_allocate)


@torch.library.custom_op("lit_shift::stem_grad", mutates_args=())
def stem_grad_op(
    grad: Tensor, saved: Sequence[Tensor], measured: bool, stride: int, eps: float
) -> list[Tensor]:
    """`saved` is the stem's first four arguments and then its results."""
    x, *parameters, out, stats, memo = bn.dense(*saved)
    grads = bn.room_for_grads(*parameters, dtype=torch.float32)
    operands = (x, [*bn.widened(*parameters), stats, memo], stride, measured, eps, out)
    native.kernels(x).stem_grad(*operands, grad.contiguous(), grads, native.allows_tf32())
    return bn.converted(grads, [p.dtype for p in parameters])


@stem_grad_op.register_fake
def _(grad: Tensor, saved: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    return bn.room_for_grads(*saved[1:4])


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    *learned, stats, ctx.stride, ctx.eps = inputs
    ctx.measured = stats is None
    ctx.save_for_backward(*learned, *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple:
    if grad is None:
        return (None,) * 7
    saved = ctx.saved_tensors
    if torch.is_grad_enabled() or ctx.needs_input_grad[0]:
        inputs = (*saved[:4], None if ctx.measured else saved[5], ctx.stride, ctx.eps)
        return reference_backward(stem_reference, inputs, grad)
    return None, *stem_grad_op(grad, saved, ctx.measured, ctx.stride, ctx.eps), None, None, None


stem_op.register_autograd(_backward, setup_context=_save)
