"""Channel shift and address shift on their own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lit_shift import native
from lit_shift.functional.moves import (
    FOUR_WAYS,
    channel_offsets,
    moves_for,
    roll_for,
)
from lit_shift.functional.shift_plan import kernel_offsets


def channel_shift(x: Tensor, groups: int) -> Tensor:
    """Rotates the channels by half a group: `y[n, c] = x[n, (c + C / (2 * groups)) % C]`.

    Args:
        x: [batch, channels, height, width], with channels divisible by `2 * groups`.
        groups: Of the convolution that follows.

    Returns:
        A shifted copy of `x`.

    Raises:
        ValueError: `x` has another shape, or `groups` is below 1.
    """
    if torch.overrides.has_torch_function_unary(x):
        return torch.overrides.handle_torch_function(channel_shift, (x,), x, groups)
    check_map(x)
    return shift(x, [0, 0], roll_for(groups, int(x.size(1))))


def address_shift(x: Tensor, directions: Sequence[str] = FOUR_WAYS) -> Tensor:
    """Moves equal slices of channels by one pixel each, by reading from a shifted address.

    There is no padding: a row spills into the next row, a plane into the next plane, and a
    sample's end into its own start.

    Args:
        x: [batch, channels, height, width], with channels divisible by the number of directions.
        directions: One for each slice; by default `left`, `up`, `right`, `down`. The others are
            `up-left`, `up-right`, `down-left`, `down-right` and `stay`.

    Returns:
        A shifted copy of `x`.

    Raises:
        ValueError: `x` has another shape, or a direction is unknown.
        TypeError: `directions` is one string.
    """
    if torch.overrides.has_torch_function_unary(x):
        return torch.overrides.handle_torch_function(address_shift, (x,), x, directions)
    check_map(x)
    return shift(x, moves_for(directions, int(x.size(1))), 0)


def check_map(x: Tensor) -> None:
    if x.dim() != 4 or x.size(1) == 0 or x.size(2) == 0 or x.size(3) == 0:
        raise ValueError(
            "expected a [batch, channels, height, width] map in which only the batch may be empty, "
            f"got shape {list(x.shape)}"
        )


def shift(x: Tensor, moves: list[int], roll: int) -> Tensor:
    if not native.has_kernels(x) or x.dtype != native.compute_dtype(x, x.dtype):
        return shift_reference(x, moves, roll)
    if native.is_recorded(x) or (x.requires_grad and torch.is_grad_enabled()):
        return shift_op(x, moves, roll)
    return _run_kernel(x, moves, roll)


def shift_reference(x: Tensor, moves: list[int], roll: int) -> Tensor:
    channels, pixels = x.size(1), x.size(2) * x.size(3)
    index = torch.arange(channels * pixels, device=x.device).view(channels, pixels)
    index = (index + channel_offsets(x, channels, moves, roll)[:, None]) % (channels * pixels)
    return x.flatten(1).gather(1, index.view(1, -1).expand(x.size(0), -1)).view(x.shape)


def _run_kernel(x: Tensor, moves: Sequence[int], roll: int, transposed: bool = False) -> Tensor:
    """The shift, or its transpose, which is its gradient."""
    kernel = native.kernels(x).shift_grad if transposed else native.kernels(x).shift
    out = x.new_empty(x.shape)
    kernel(x.contiguous(), kernel_offsets(x, x.size(1), moves, roll), out)
    return out


shift_op = torch.library.custom_op("lit_shift::shift", _run_kernel, mutates_args=())


@shift_op.register_fake
def _(x: Tensor, moves: Sequence[int], roll: int, transposed: bool = False) -> Tensor:
    return x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    _, ctx.moves, ctx.roll, ctx.transposed = inputs


def _backward(ctx: Any, grad: Tensor) -> tuple:
    return shift_op(grad, ctx.moves, ctx.roll, not ctx.transposed), None, None, None


shift_op.register_autograd(_backward, setup_context=_save)
