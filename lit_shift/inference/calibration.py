"""Measures the range of a folded network's input and maps, on the user's images."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_shift._errors import InputError
from lit_shift.inference.folded_reference import FoldedReference
from lit_shift.inference.folding import Conv, FoldedNetwork

_PIXELS_AT_A_TIME = 1 << 16  # bounds the memory that the maps take


class Ranges(NamedTuple):
    """The images' least and greatest value; and each convolution's, in running order."""

    low: float
    high: float
    outputs: list[tuple[float, float]]


class _Observer(FoldedReference):
    def __init__(self) -> None:
        self.ends: list[Tensor] = []

    def activate(self, conv: Conv, sums: Tensor, residual: Tensor | None) -> Tensor:
        out = super().activate(conv, sums, residual)
        self.ends.append(torch.stack(out.aminmax()))
        return out


def measure_ranges(network: FoldedNetwork, batches: Iterable[Any]) -> Ranges:
    """Reads `batches` once."""
    lows, highs, ends = [], [], []
    for images in _images(batches, network.stem.in_channels // 9):
        observer = _Observer()
        with torch.autocast("cpu", enabled=False):
            observer.last_map(network, images)
        lows.append(images.amin((0, 2, 3)))
        highs.append(images.amax((0, 2, 3)))
        ends.append(torch.stack(observer.ends))
    if not ends:
        raise InputError("calibration holds no images; if it is an iterator, it may be used up")
    low, high, found = torch.stack(lows).amin(0), torch.stack(highs).amax(0), torch.stack(ends)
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
    outputs = zip(found[:, :, 0].amin(0).tolist(), found[:, :, 1].amax(0).tolist(), strict=True)
    return Ranges(low.min().item(), high.max().item(), list(outputs))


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
