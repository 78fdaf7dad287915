"""Grouped 1×1 convolution that applies both shifts as load offsets, and shortcut shift.

With a `shortcut`, the result is `cat([shortcut, convolution], 1)`. The op allocates that tensor
first, and the convolution writes its slice of it and reads its gradient from there.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift import native
from lit_shift._torch_private import is_batched
from lit_shift.functional.higher_order import reference_backward
from lit_shift.functional.shift import check_map, shift_reference
from lit_shift.functional.shift_plan import kernel_offsets


def shift_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shortcut: Tensor | None,
    moves: list[int],
    roll: int,
    groups: int,
    stride: int,
) -> Tensor:
    check_map(x)
    if x.size(1) != weight.size(1) * groups:
        raise ValueError(f"expected {weight.size(1) * groups} input channels, got {x.size(1)}")
    if shortcut is not None:
        height, width = strided_size(x, stride)
        if (
            shortcut.dim() != 4
            or shortcut.size(0) != x.size(0)
            or (shortcut.size(2) != height or shortcut.size(3) != width)
        ):
            raise ValueError(
                f"the shortcut must have shape [{x.size(0)}, any, {height}, {width}], "
                f"got {list(shortcut.shape)}"
            )
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only this exact form)
        if _has_kernels(x, weight, shortcut):
            dtype = x.dtype
            if torch.is_autocast_enabled(x.device.type):
                dtype = torch.get_autocast_dtype(x.device.type)
            if shortcut is not None:
                dtype = torch.promote_types(dtype, shortcut.dtype)
            x = x.to(native.compute_dtype(x, dtype))
            shortcut = None if shortcut is None else shortcut.to(x.dtype)
            bias = None if bias is None else bias.float()
            op = (
                shift_conv_op if native.is_recorded(x, weight, bias, shortcut) else _ShiftConv.apply
            )
            return op(x, weight.float(), bias, shortcut, moves, roll, groups, stride).to(dtype)
    return shift_conv_reference(x, weight, bias, shortcut, moves, roll, groups, stride)


def _has_kernels(x: Tensor, weight: Tensor, shortcut: Tensor | None) -> bool:
    if not native.has_kernels(x) or not all(
        t is None or native.has_kernels(t) for t in (weight, shortcut)
    ):
        return False
    return x.dtype == weight.dtype or torch.is_autocast_enabled(x.device.type)


def strided_size(x: Tensor, stride: int) -> tuple[int, int]:
    return (x.size(2) + stride - 1) // stride, (x.size(3) + stride - 1) // stride


def shift_conv_reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shortcut: Tensor | None,
    moves: list[int],
    roll: int,
    groups: int,
    stride: int,
) -> Tensor:
    out = F.conv2d(shift_reference(x, moves, roll), weight, bias, stride=stride, groups=groups)
    return out if shortcut is None else torch.cat([shortcut, out], 1)


def _allocate(*inputs: Any) -> Tensor:
    x, weight, _, shortcut, *_, stride = inputs
    channels = weight.size(0) + (0 if shortcut is None else shortcut.size(1))
    return x.new_empty(x.size(0), channels, *strided_size(x, stride))


def _run_kernel(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shortcut: Tensor | None,
    moves: Sequence[int],
    roll: int,
    groups: int,
    stride: int,
) -> Tensor:
    offsets = kernel_offsets(x, x.size(1), moves, roll)
    out = _allocate(x, weight, bias, shortcut, moves, roll, groups, stride)
    if shortcut is not None:
        out[:, : shortcut.size(1)] = shortcut
    bias = None if bias is None else bias.contiguous()
    native.kernels(x).shift_conv(
        x.contiguous(),
        weight.contiguous(),
        bias,
        offsets,
        groups,
        stride,
        out,
        native.allows_tf32(),
    )
    return out


shift_conv_op = torch.library.custom_op("lit_shift::shift_conv", _run_kernel, mutates_args=())
shift_conv_op.register_fake(_allocate)


def _run_grad_kernel(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    moves: Sequence[int],
    roll: int,
    groups: int,
    stride: int,
    of_weight: bool,
) -> Tensor:
    """The gradient of the weight, or else of the input."""
    settings = (kernel_offsets(x, x.size(1), moves, roll), groups, stride)
    kernels, grad, tf32 = native.kernels(x), grad.contiguous(), native.allows_tf32()
    if of_weight:
        dw = weight.new_empty(weight.shape)
        kernels.shift_conv_weight_grad(grad, x.contiguous(), *settings, dw, tf32)
        return dw
    dx = x.new_empty(x.shape)
    kernels.shift_conv_input_grad(grad, weight.contiguous(), *settings, dx, tf32)
    return dx


shift_conv_grad_op = torch.library.custom_op(
    "lit_shift::shift_conv_grad", _run_grad_kernel, mutates_args=()
)


@shift_conv_grad_op.register_fake
def _(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    moves: Sequence[int],
    roll: int,
    groups: int,
    stride: int,
    of_weight: bool,
) -> Tensor:
    return weight.new_empty(weight.shape) if of_weight else x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x, weight, _, _, *ctx.settings = inputs
    ctx.save_for_backward(x, weight)


def _backward(ctx: Any, grad: Tensor) -> tuple:
    x, weight = ctx.saved_tensors
    want_x, want_weight, want_bias, want_shortcut = ctx.needs_input_grad[:4]
    shortcut_grad, own = grad.split([grad.size(1) - weight.size(0), weight.size(0)], 1)
    if torch.is_grad_enabled() and (want_x or want_weight):
        inputs = (x, weight.to(x.dtype), None, None, *ctx.settings)
        dx, dw, *_ = reference_backward(shift_conv_reference, inputs, own)
    else:
        is_wrapped = native.is_recorded(grad, x, weight) or is_batched(grad)
        op: Any = shift_conv_grad_op if is_wrapped else _run_grad_kernel
        grad = grad.contiguous()
        dx = op(grad, x, weight, *ctx.settings, False) if want_x else None
        dw = op(grad, x, weight, *ctx.settings, True) if want_weight else None
    dbias = own.sum((0, 2, 3), dtype=weight.dtype) if want_bias else None
    return dx, dw, dbias, shortcut_grad if want_shortcut else None, None, None, None, None


shift_conv_op.register_autograd(_backward, setup_context=_save)


class _ShiftConv(torch.autograd.Function):
    """The op without its wrappers."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save(ctx, inputs, out := _run_kernel(*inputs))
        return out

    backward = staticmethod(_backward)
