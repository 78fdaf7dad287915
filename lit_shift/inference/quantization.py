"""Post-training quantisation of a folded network, and the reference for the int8 kernels.

A map is uint8, with one scale for all that a convolution writes; it follows a ReLU, so its zero is
0. The image is uint8 with a zero point. Weights are int8, with a scale for each output channel, and
have their inputs' scales folded in. A convolution is

    out = clamp(round((float32(bias + weight · x) + residual_scale * residual) * scale), 0, 255)

with an exact int32 sum, and ties rounded to even.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_shift._errors import InputError
from lit_shift.inference.alignment import align
from lit_shift.inference.calibration import measure_ranges
from lit_shift.inference.folded_reference import FoldedReference
from lit_shift.inference.folding import Conv, FoldedNetwork

# These keep a sum, with its bias and residual, below 2^31.
_MAX_INPUTS, _MAX_BIAS, _MAX_RESIDUAL_SCALE = 1 << 15, 1 << 29, 1 << 20


class QuantizedNetwork(NamedTuple):
    """An image becomes `round(x * input_scale + zero_point)`, and the last map is scaled back."""

    network: FoldedNetwork
    input_scale: float
    zero_point: int
    result_scales: Tensor  # one for each of the model's channels; idle ones may follow those


def quantize(network: FoldedNetwork, batches: Iterable[Any]) -> QuantizedNetwork:
    """Each range is the whole of what `batches` reach."""
    channels, network = network.width, align(network)
    low, high, maxima = measure_ranges(network, batches)
    step, largest = (max(high, 0) - min(low, 0)) / 255, iter(maxima)
    zero_point = round(-min(low, 0) / step)
    steps = torch.full([network.stem.in_channels], step, dtype=torch.float64, device="cpu")
    stem, x = _quantize_conv(network.stem, steps, next(largest), zero_point=zero_point)
    blocks = []
    for block in network.blocks:
        conv1, mid = _quantize_conv(block.conv1, x, next(largest)) if block.conv1 else (None, x)
        mid = mid[[read.channel for read in block.shift]]
        residual = x if block.shortcut == "add" else None
        conv2, out = _quantize_conv(block.conv2, mid, next(largest), residual)
        blocks.append(block._replace(conv1=conv1, conv2=conv2))
        x = torch.cat([x, out])[-block.width :]
    return QuantizedNetwork(FoldedNetwork(stem, blocks), 1 / step, zero_point, x[:channels].float())


def _quantize_conv(
    conv: Conv, x: Tensor, largest: float, residual: Tensor | None = None, zero_point: int = 0
) -> tuple[Conv, Tensor]:
    """`x`, `residual` and the second result say what one step is worth in each channel of a map."""
    if conv.weight.size(1) > _MAX_INPUTS:
        raise InputError(
            f"int8 sums take at most {_MAX_INPUTS} channels, and a layer has {conv.weight.size(1)}"
        )
    if not (conv.weight.isfinite().all() and conv.bias.isfinite().all()):
        raise InputError("the model has NaN or infinite weights")
    weight = (conv.weight.unflatten(0, (conv.groups, -1)) * x.view(conv.groups, 1, -1)).flatten(
        0, 1
    )
    residual = torch.zeros_like(weight[:, 0]) if residual is None else residual
    least = [
        weight.abs().amax(1) / 127,
        conv.bias.abs() / _MAX_BIAS,
        residual / _MAX_RESIDUAL_SCALE,
    ]
    unit = torch.stack(least).amax(0).clamp(min=1e-100)  # of the sums
    # With no scale above 1, the scaled sums fit int32 too.
    step = max(largest / 255, unit.max().item())
    weight = (weight / unit[:, None]).round()
    bias = (conv.bias / unit).round() - zero_point * weight.sum(1)
    # With 16 bits, its product with a byte is exact. So fusing the multiply-add changes nothing.
    residual_scale = ((residual / unit).float().view(torch.int32) & -256).view(torch.float32)
    quantized = conv._replace(
        weight=weight.to(torch.int8),
        bias=bias.to(torch.int32),
        scale=(unit / step).float(),
        residual_scale=residual_scale,
    )
    return quantized, torch.full_like(unit, step)


class Int8Reference(FoldedReference):
    """Gives the kernels' last map, bit for bit. Its integers are exact in float64."""

    def __init__(self, quantized: QuantizedNetwork) -> None:
        self.quantized = quantized

    def __call__(self, images: Tensor) -> Tensor:
        scales = self.quantized.result_scales
        levels = self.last_map(self.quantized.network, images.float())
        return levels[:, : len(scales)].float() * scales[:, None, None]

    def taps(self, images: Tensor, stride: int) -> Tensor:
        _, scale, zero, _ = self.quantized
        levels = (super().taps(images, stride) * scale).clamp(-zero, 255 - zero) + zero
        return levels.round().double()

    def activate(self, conv: Conv, sums: Tensor, residual: Tensor | None) -> Tensor:
        assert conv.scale is not None and conv.residual_scale is not None
        sums = sums.float()
        if residual is not None:
            sums = sums + residual.float() * conv.residual_scale[:, None, None]
        return (sums * conv.scale[:, None, None]).round().clamp(0, 255).double()

    def pool(self, x: Tensor) -> Tensor:
        return super().pool(x).round()
