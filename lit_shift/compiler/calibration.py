"""Measures the range of a folded network's input and maps, on the user's images."""

import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lit_shift._errors import InputError
from lit_shift.compiler.folded_reference import FoldedReference
from lit_shift.compiler.folding import Conv, FoldedNetwork

_PIXELS_AT_A_TIME = 1 << 16  # bounds the memory that the maps take
# One image in eight may be an outlier: it reaches more than four times as far as all the others.
_ONE_IN, _FARTHEST = 8, 4
# The shipped networks' logits are off by 5%. At 30% they lose up to five points of top-1.
_SAMPLE, _TOLERANCE = 64, 0.3


class Ranges(NamedTuple):
    """The images' least and greatest value; and each convolution's, in running order."""

    low: float
    high: float
    outputs: list[tuple[float, float]]
    sample: list[Tensor]  # of the images, drawn evenly


class _Observer(FoldedReference):
    def __init__(self, images: Tensor) -> None:
        self.ends: list[Tensor] = []
        self.observe(images)

    def observe(self, x: Tensor) -> Tensor:
        self.ends.append(torch.stack(x.flatten(1).aminmax(dim=1), 1))
        return x

    def activate(self, conv: Conv, sums: Tensor, residual: Tensor | None) -> Tensor:
        return self.observe(super().activate(conv, sums, residual))


def measure_ranges(network: FoldedNetwork, batches: Iterable[Any]) -> Ranges:
    """Reads `batches` once."""
    lows, highs, ends, count, draws = [], [], [], 0, random.Random(0)
    sample: dict[int, Tensor] = {}
    for images in _images(batches, network.stem.in_channels // 9):
        observer = _Observer(images)
        with torch.autocast("cpu", enabled=False):
            observer.last_map(network, images)
        lows.append(images.amin((0, 2, 3)))
        highs.append(images.amax((0, 2, 3)))
        ends.append(torch.stack(observer.ends, 1))
        for image in images.split(1):  # reservoir sampling
            if (place := count if count < _SAMPLE else draws.randint(0, count)) < _SAMPLE:
                sample[place] = image.clone()
            count += 1
    if not ends:
        raise InputError("calibration holds no images; if it is an iterator, it may be used up")
    low, high, found = torch.stack(lows).amin(0), torch.stack(highs).amax(0), torch.cat(ends)
    if (high - low < 1e-30).all():
        raise InputError(
            f"the calibration images are constant: every pixel is {low.tolist()}. Give images "
            "like those that the model will see"
        )
    if not found.isfinite().all():
        raise InputError(
            "the model gives NaN or infinity on the calibration images, which range from "
            f"{low.min():.3g} to {high.max():.3g}; check its weights and their normalisation"
        )
    image_range, *outputs = _without_outliers(found)
    return Ranges(*image_range, outputs, [*sample.values()])


def _without_outliers(ends: Tensor) -> list[tuple[float, float]]:
    """Each layer's range, from its least and greatest value for each image: [images, layers, 2]."""
    reach = ends.abs().amax(2)
    usual = reach.kthvalue(len(reach) - len(reach) // _ONE_IN, 0).values
    is_outlier = (reach > _FARTHEST * usual) & (usual > 0)
    kept = ends.masked_fill(is_outlier[..., None], 0)  # which every range holds
    return list(zip(kept[..., 0].amin(0).tolist(), kept[..., 1].amax(0).tolist(), strict=True))


def check_agreement(rounded: nn.Module, exact: nn.Module, images: list[Tensor]) -> None:
    """Refuses a quantised model that is far from float32 on more than the outliers."""
    pairs = ((rounded(x), exact(x)) for x in images)
    errors, sizes = torch.stack(
        [torch.stack([(own - out).square().mean(), out.square().mean()]) for own, out in pairs], 1
    ).sqrt()
    off = int((errors > _TOLERANCE * sizes.clamp(min=sizes.median())).sum())
    if off > len(images) // _ONE_IN:
        reach = torch.stack([x.abs().max() for x in images])
        raise InputError(
            f"in int8 the model's output is off by more than {_TOLERANCE:.0%} for {off} of "
            f"{len(images)} calibration images, whose largest values are from {reach.min():.3g} to "
            f"{reach.max():.3g}. Normalise them all as for validation; if they are, use float32"
        )


def _images(batches: Iterable[Any], channels: int) -> Iterator[Tensor]:
    """Checked float32 images, a few at a time."""
    if not isinstance(batches, Iterable) or isinstance(batches, str):
        raise InputError(f"calibration must be batches of images, got {type(batches).__name__}")
    for number, batch in enumerate([batches] if isinstance(batches, Tensor) else batches):
        images, name = batch, f"calibration batch {number}"
        if isinstance(batch, Sequence) and batch:
            images = batch[0]
        if not isinstance(images, Tensor):
            raise InputError(
                f"{name} must be a tensor, or a sequence that starts with one; "
                f"got {type(batch).__name__}"
            )
        if images.dim() != 4 or images.size(1) != channels or 0 in images.shape[2:]:
            raise InputError(
                f"{name} must have shape [batch, {channels}, height, width], "
                f"got {list(images.shape)}"
            )
        if not images.is_floating_point():
            raise InputError(f"{name} must be normalised floating-point images, got {images.dtype}")
        images = images.detach().to("cpu", torch.float32)
        if not images.isfinite().all():
            raise InputError(f"{name} holds NaN or infinity")
        if len(images):
            yield from images.split(max(1, _PIXELS_AT_A_TIME // images[0, 0].numel()))
