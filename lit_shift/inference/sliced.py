"""The shifts in the form that other runtimes run best: cuts and a join, with no index table."""

import copy
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from lit_shift.models.layers import Shift, ShiftConv2d
from lit_shift.native import is_tracing


class SlicedShift(nn.Module):
    """Cuts a sample where its runs start and end, and joins the pieces: one copy each way."""

    def __init__(self, shift: Shift | ShiftConv2d) -> None:
        super().__init__()
        self.moves, self.roll = tuple(shift.moves), shift.roll

    def forward(self, x: Tensor) -> Tensor:
        channels, height, width = map(int, x.shape[1:])
        sizes, order = _pieces(channels, height, width, self.moves, self.roll)
        # An export would trace the whole split again for each view of it, so it takes copies.
        split: Any = torch.split_with_sizes_copy if is_tracing(x) else torch.split
        pieces = split(x.flatten(1), sizes, 1)
        return torch.cat([pieces[i] for i in order], 1).view(x.shape)


@lru_cache
def _pieces(
    channels: int, height: int, width: int, moves: tuple[int, ...], roll: int
) -> tuple[list[int], list[int]]:
    length = channels * height * width
    run = length // (len(moves) // 2)
    starts = [
        (i * run + roll * height * width + dy * width + dx) % length
        for i, (dy, dx) in enumerate(zip(moves[::2], moves[1::2], strict=True))
    ]
    cuts = sorted({0, *starts, *((start + run) % length for start in starts)})
    sizes = [end - begin for begin, end in zip(cuts, [*cuts[1:], length], strict=True)]
    order = []
    for start in starts:
        piece, left = cuts.index(start), run
        while left:
            order.append(piece)
            piece, left = (piece + 1) % len(cuts), left - sizes[piece]
    return sizes, order


def with_sliced_shifts(model: nn.Module) -> nn.Module:
    """A copy of the model, for graphs with a fixed size of image."""
    model = copy.deepcopy(model)
    for name, layer in list(model.named_modules()):
        if type(layer) is Shift:
            model.set_submodule(name, SlicedShift(layer))
        elif type(layer) is ShiftConv2d:
            shape = (layer.in_channels, layer.out_channels, 1, layer.stride[0])
            conv = nn.Conv2d(*shape, groups=layer.groups, device="meta")
            conv.weight, conv.bias = layer.weight, layer.bias
            model.set_submodule(name, nn.Sequential(SlicedShift(layer), conv))
    return model.train(model.training)
