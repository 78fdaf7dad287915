"""From stored samples to a model's input, a batch at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Crop(NamedTuple):
    """Pads a square image with black, crops it, maybe mirrors it, and normalises it."""

    size: int
    padding: int
    flip: bool
    mean: Sequence[float]
    std: Sequence[float]

    def places(self, stored: int, draws: Tensor | None, count: int) -> Tensor:
        """Each sample's (top, left, mirrored), from its draw; without draws, the centre."""
        choices = stored + 2 * self.padding - self.size + 1
        if draws is None:
            return torch.tensor([(stored - self.size) // 2] * 2 + [0]).repeat(count, 1)
        top, left = draws // 2 % choices, draws // 2 // choices % choices
        return torch.stack([top - self.padding, left - self.padding, draws % 2 * self.flip], 1)

    def levels(self) -> Tensor:
        """[3, 256]: what each byte of each channel becomes."""
        mean, std = (torch.tensor(values).float().view(3, 1) for values in (self.mean, self.std))
        return (torch.arange(256) - mean * 255) / (std * 255)

    def __call__(self, images: Tensor, draws: Tensor | None = None) -> Tensor:
        top, left, mirrored = self.places(images.size(2), draws, len(images)).unbind(1)
        crops = F.pad(images, [self.padding] * 4).unfold(2, self.size, 1).unfold(3, self.size, 1)
        images = crops[torch.arange(len(images)), :, top + self.padding, left + self.padding]
        images[mirrored == 1] = images[mirrored == 1].flip(3)
        mean, std = (torch.tensor(v).float().view(3, 1, 1) * 255 for v in (self.mean, self.std))
        return images.contiguous().float().sub_(mean).div_(std)


class Standardise:
    """Centres features, and divides them all by one number."""

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self.mean, self.std = torch.tensor(mean), torch.tensor(std)

    def __call__(self, features: Tensor, draws: Tensor | None = None) -> Tensor:
        return features.to(torch.float32, copy=True).sub_(self.mean).div_(self.std)


Transform = Crop | Standardise
