"""How a shift is described to the ops.

`moves` is a flat list of (dy, dx) pairs, one for each equal slice of channels, and `roll` is the
channel shift. Output channel c reads from (c + roll)·H·W + dy·W + dx onwards.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_ROWS, _COLUMNS = {"up": 1, "": 0, "down": -1}, {"left": 1, "": 0, "right": -1}
DIRECTIONS = {
    "-".join(filter(None, (row, column))) or "stay": (dy, dx)
    for row, dy in _ROWS.items()
    for column, dx in _COLUMNS.items()
}
FOUR_WAYS = ("left", "up", "right", "down")
NINE_WAYS = tuple(DIRECTIONS)


def slices_for(directions: Sequence[str], channels: int) -> tuple[list[int], list[int]]:
    """The moves of the slices, and their widths. Nine directions may leave channels, which stay."""
    if isinstance(directions, str):
        raise TypeError(f"directions must be a sequence of names, such as ({directions!r},)")
    for name in directions:
        if name not in DIRECTIONS:
            raise ValueError(f"unknown direction {name!r}; use {', '.join(DIRECTIONS)}")
    if not directions:
        raise ValueError("address shift needs at least one direction")
    width, left = divmod(channels, len(directions))
    if left and not (width and tuple(directions) == NINE_WAYS):
        raise ValueError(
            f"address shift gives each direction an equal slice, so channels ({channels}) must be "
            f"divisible by the number of directions ({len(directions)})"
        )
    moves, widths = (
        [step for name in directions for step in DIRECTIONS[name]],
        [width] * len(directions),
    )
    return ([*moves, 0, 0], [*widths, left]) if left else (moves, widths)


def moves_for(directions: Sequence[str], channels: int) -> list[int]:
    return in_equal_slices(*slices_for(directions, channels))


def in_equal_slices(moves: list[int], widths: list[int]) -> list[int]:
    unit = math.gcd(*widths)
    return [
        step
        for i, width in enumerate(widths)
        for step in moves[2 * i : 2 * i + 2] * (width // unit)
    ]


def check_groups(groups: int) -> None:
    if groups < 1:
        raise ValueError(f"groups must be at least 1, got {groups}")


def roll_for(groups: int, channels: int) -> int:
    check_groups(groups)
    if channels % (2 * groups):
        raise ValueError(
            f"channel shift moves by half a group, so channels ({channels}) must be divisible by "
            f"2 * groups ({2 * groups})"
        )
    return channels // (2 * groups)


def channel_offsets(x: Tensor, channels: int, moves: list[int], roll: int) -> Tensor:
    """Each channel's offset in elements, for a map with the plane size and device of `x`.

    It is filled in on that device, since a CUDA graph cannot hold a copy from a Python list.
    """
    height, width, slices = x.size(2), x.size(3), len(moves) // 2
    runs: list[Tensor] = []
    begin = 0
    for end in range(1, slices + 1):
        dy, dx = moves[2 * begin], moves[2 * begin + 1]
        if end == slices or moves[2 * end] != dy or moves[2 * end + 1] != dx:
            offset = (roll * height + dy) * width + dx
            length = (end - begin) * (channels // slices)
            runs.append(torch.full([length], offset, dtype=torch.int64, device=x.device))
            begin = end
    return torch.cat(runs)
