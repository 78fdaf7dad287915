"""The shifts in the form that other runtimes run best: cuts and a join, with no index table."""

import copy
import importlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from lit_shift.functional.shift import shift_op
from lit_shift.models.layers import Shift, ShiftConv2d


class SlicedShift(nn.Module):
    """Cuts a sample where its runs start and end, and joins the pieces: one copy each way."""

    def __init__(self, shift: Shift | ShiftConv2d) -> None:
        super().__init__()
        self.moves, self.roll = tuple(shift.moves), shift.roll

    def forward(self, x: Tensor) -> Tensor:
        if torch.onnx.is_in_onnx_export():  # tracing each piece would double the export's time
            return shift_op(x, self.moves, self.roll)
        sizes, order = _pieces(*map(int, x.shape[1:]), self.moves, self.roll)
        pieces = x.flatten(1).split(sizes, 1)
        return torch.cat([pieces[i] for i in order], 1).view(x.shape)


def shift_in_onnx(x: Any, moves: Sequence[int], roll: int) -> Any:
    """`SlicedShift` in ONNX's operators, as the exporter's translation of `shift_op`."""
    op = importlib.import_module("onnxscript").opset18
    shape = x.shape[1:]
    sizes, order = _pieces(*shape, tuple(moves), roll)
    pieces = op.SplitToSequence(op.Flatten(x), sizes, axis=1)
    joined = op.Concat(*(op.SequenceAt(pieces, i) for i in order), axis=1)
    return op.Reshape(joined, [-1, *shape])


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
