"""The shifts as layers. docs/shifts.md defines them.

Paper: Shift-based Primitives for Efficient Convolutional Neural Networks
    Huasong Zhong, Xianggen Liu, Yihui He and Yuchun Ma, 2018. https://arxiv.org/abs/1809.08458
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lit_shift.functional.feature_map_shift import feature_map_shift
from lit_shift.functional.moves import FOUR_WAYS, check_groups, moves_for, roll_for, slices_for
from lit_shift.functional.shift import shift_reference
from lit_shift.functional.shift_conv import shift_conv

# These branch on shapes, so FX records them as single calls.
torch.fx.wrap("shift_reference")
torch.fx.wrap("shift_conv")
torch.fx.wrap("feature_map_shift")


def factory_of(module: nn.Module) -> dict[str, Any]:
    """The `device` and `dtype` of its first parameter, for a layer that joins it."""
    first = next(module.parameters(), None)
    return {} if first is None else {"device": first.device, "dtype": first.dtype}


def check_widths(groups: int, **widths: int) -> None:
    check_groups(groups)
    for name, width in widths.items():
        if width < 1 or width % groups:
            raise ValueError(
                f"{name} ({width}) must be positive and divisible by groups ({groups})"
            )


class Shift(nn.Module):
    """Channel shift and then address shift, in plain PyTorch, for a block's layer-by-layer path.

    `roll` is the channel shift, in channels. `moves` has two steps, vertical and horizontal, for
    each slice of channels.
    """

    def __init__(self, channels: int, groups: int, directions: Sequence[str]) -> None:
        super().__init__()
        self.moves = moves_for(directions, channels)
        self.roll = roll_for(groups, channels) if groups > 1 else 0

    def forward(self, x: Tensor) -> Tensor:
        return shift_reference(x, self.moves, self.roll)

    def extra_repr(self) -> str:
        return f"slices={len(self.moves) // 2}, roll={self.roll}"


class FeatureMapShift(nn.Module):
    """Moves slices of channels by a pixel, with zero padding."""

    def __init__(self, channels: int, directions: Sequence[str]) -> None:
        super().__init__()
        self.moves, self.widths = slices_for(directions, channels)

    def forward(self, x: Tensor) -> Tensor:
        return feature_map_shift(x, self.moves, self.widths)


class ShiftConv2d(nn.Conv2d):
    """Channel shift, address shift and a grouped 1×1 convolution, as one op that copies nothing.

    It equals `conv(address_shift(channel_shift(x, groups), directions))`, and its parameters are
    those of that `nn.Conv2d`.

    Args:
        in_channels: Divisible by `2 * groups` and by the number of directions.
        out_channels: Divisible by `groups`.
        stride: Of the convolution, which samples the shifted map.
        groups: Of the convolution and of the channel shift.
        directions: As for `address_shift`, or None for no address shift.
        channel_shift: False leaves the channels in place. With one group they always stay.
        bias: Whether to add a learned bias.
        device: Of the parameters.
        dtype: Of the parameters.

    Raises:
        ValueError: A width is not divisible as above, a direction is unknown, or `stride` is not
            one positive integer.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        stride: int = 1,
        groups: int = 1,
        directions: Sequence[str] | None = FOUR_WAYS,
        channel_shift: bool = True,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_widths(groups, in_channels=in_channels, out_channels=out_channels)
        if not isinstance(stride, int) or stride < 1:
            raise ValueError(f"stride must be one positive integer, got {stride!r}")
        super().__init__(
            in_channels,
            out_channels,
            1,
            stride,
            groups=groups,
            bias=bias,
            device=device,
            dtype=dtype,
        )
        self.moves = [0, 0] if directions is None else moves_for(directions, in_channels)
        self.roll = roll_for(groups, in_channels) if channel_shift and groups > 1 else 0

    def forward(self, input: Tensor, shortcut: Tensor | None = None) -> Tensor:
        """Shifts and convolves.

        Args:
            input: [batch, in_channels, height, width].
            shortcut: A map of the output's size. The convolution then writes next to a copy of it.

        Returns:
            The output, or `torch.cat([shortcut, output], 1)`.

        Raises:
            ValueError: A shape does not fit.
        """
        return shift_conv(
            input,
            self.weight,
            self.bias,
            shortcut,
            self.moves,
            self.roll,
            self.groups,
            self.stride[0],
        )
