"""Post-training quantisation of a folded network, and the reference for the int8 kernels.

The image and the maps are uint8, with one scale and one zero point for all that a convolution
writes. After a ReLU the zero point is 0, so the clamp below is that ReLU. Weights are int8, with a
scale for each output channel, and have their inputs' scales folded in. A convolution is

    out = clamp(round((float32(bias + weight · x) + residual_scale * residual) * scale), 0, 255)

with an exact int32 sum, and ties rounded to even. All zero points are folded into the bias.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_shift._errors import InputError
from lit_shift.compiler.alignment import align
from lit_shift.compiler.calibration import measure_ranges
from lit_shift.compiler.folded_reference import FoldedReference
from lit_shift.compiler.folding import Block, Conv, FoldedNetwork

# These keep a sum, with its bias and residual, below 2^31.
_MAX_INPUTS, _MAX_BIAS, _MAX_ZERO_POINT, _MAX_RESIDUAL_SCALE = 1 << 15, 1 << 29, 1 << 28, 1 << 20


class Levels(NamedTuple):
    """In each channel of a map, a byte is worth `step * (byte - zero_point)`."""

    step: Tensor
    zero_point: Tensor

    @staticmethod
    def uniform(channels: int, step: float, zero_point: int) -> "Levels":
        ones = torch.ones(channels, dtype=torch.float64, device="cpu")
        return Levels(step * ones, zero_point * ones)

    def select(self, channels: list[int] | slice) -> "Levels":
        return Levels(self.step[channels], self.zero_point[channels])


class QuantizedNetwork(NamedTuple):
    """An image becomes `round(x * input_scale + zero_point)`, and the last map is scaled back."""

    network: FoldedNetwork
    input_scale: float
    zero_point: int
    result: Levels  # of the model's channels, in float32; idle ones may follow those
    sample: list[Tensor]  # some of the calibration images


def quantize(network: FoldedNetwork, batches: Iterable[Any]) -> QuantizedNetwork:
    """Each range is what `batches` reach, but for outliers."""
    channels, network = network.width, align(network)
    low, high, outputs, sample = measure_ranges(network, batches)
    step, ranges = (max(high, 0) - min(low, 0)) / 255, iter(outputs)
    zero_point = round(-min(low, 0) / step)
    image = Levels.uniform(network.stem.in_channels, step, zero_point)
    stem, x = _quantize_conv(network.stem, image, *next(ranges))
    blocks = []
    for block in network.blocks:
        conv1, mid = _quantize_conv(block.conv1, x, *next(ranges)) if block.conv1 else (None, x)
        mid = mid.select([read.channel for read in block.shift])
        residual = x if block.shortcut == "add" else None
        conv2, out = _quantize_conv(block.conv2, mid, *next(ranges), residual)
        if block.projection:
            projection, out = _quantize_conv(block.projection, x, *next(ranges), out)
            block = block._replace(projection=projection)
        blocks.append(block._replace(conv1=conv1, conv2=conv2, zero_points=x.zero_point))
        x = Levels(*map(torch.cat, zip(x, out, strict=True))).select(slice(-block.width, None))
    result = Levels(*(each[:channels].float() for each in x))
    return QuantizedNetwork(FoldedNetwork(stem, blocks), 1 / step, zero_point, result, sample)


def _quantize_conv(
    conv: Conv, x: Levels, low: float, high: float, residual: Levels | None = None
) -> tuple[Conv, Levels]:
    """Also returns the levels of its output, which spans `low` to `high`."""
    if conv.weight.size(1) > _MAX_INPUTS:
        raise InputError(
            f"int8 sums take at most {_MAX_INPUTS} channels, and a layer has {conv.weight.size(1)}"
        )
    if not (conv.weight.isfinite().all() and conv.bias.isfinite().all()):
        raise InputError("the model has NaN or infinite weights")
    steps, zero_points = (
        each.view(conv.groups, -1).repeat_interleave(len(conv.weight) // conv.groups, 0)
        for each in x
    )
    weight, residual = conv.weight * steps, residual or Levels.uniform(len(conv.weight), 0, 0)
    least = [
        weight.abs().amax(1) / 127,
        conv.bias.abs() / _MAX_BIAS,
        residual.step / _MAX_RESIDUAL_SCALE,
    ]
    unit = torch.stack(least).amax(0).clamp(min=1e-100)  # of the sums
    # With no scale above 1, the scaled sums fit int32 too.
    step = max((max(high, 0) - min(low, 0)) / 255, unit.max().item())
    zero_point = round(-min(low, 0) / step)
    unit = unit.clamp(min=zero_point * step / _MAX_ZERO_POINT)
    weight = (weight / unit[:, None]).round()
    # With 16 bits, its product with a byte is exact. So fusing the multiply-add changes nothing.
    residual_scale = ((residual.step / unit).float().view(torch.int32) & -256).view(torch.float32)
    bias = (conv.bias + zero_point * step) / unit - residual_scale * residual.zero_point
    bias = bias.round() - (weight * zero_points).sum(1)
    quantized = conv._replace(
        weight=weight.to(torch.int8),
        bias=bias.to(torch.int32),
        scale=(unit / step).float(),
        residual_scale=residual_scale,
    )
    return quantized, Levels.uniform(len(unit), step, zero_point)


class Int8Reference(FoldedReference):
    """Gives the kernels' last map, bit for bit. Its integers are exact in float64."""

    def __init__(self, quantized: QuantizedNetwork) -> None:
        self.quantized = quantized

    def __call__(self, images: Tensor) -> Tensor:
        step, zero_point = (each[:, None, None] for each in self.quantized.result)
        levels = self.last_map(self.quantized.network, images.float())
        return (levels[:, : len(step)].float() - zero_point) * step

    def taps(self, images: Tensor, stride: int) -> Tensor:
        scale, zero = self.quantized.input_scale, self.quantized.zero_point
        levels = (super().taps(images, stride) * scale).clamp(-zero, 255 - zero) + zero
        return levels.round().double()

    def activate(self, conv: Conv, sums: Tensor, residual: Tensor | None) -> Tensor:
        assert conv.scale is not None and conv.residual_scale is not None
        sums = sums.float()
        if residual is not None:
            sums = sums + residual.float() * conv.residual_scale[:, None, None]
        return (sums * conv.scale[:, None, None]).round().clamp(0, 255).double()

    def pool(self, block: Block, x: Tensor) -> Tensor:
        assert block.zero_points is not None
        zeros = block.zero_points[:, None, None]
        return super().pool(block, x - zeros).round() + zeros
