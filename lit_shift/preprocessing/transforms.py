"""From stored samples to a model's input, a batch at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.functional import rgb_to_grayscale


def _floats(values: Sequence[float]) -> Tensor:
    """Whatever torch's default type is."""
    return torch.tensor(values, dtype=torch.float32)


class Crop(NamedTuple):
    """Pads a square RGB image with black, crops it, maybe mirrors it, and normalises it.

    With one `mean`, the result is grey. With `rounds`, a central crop that falls between two pixels
    is placed as torchvision places it in the whole scaled photo; otherwise it is rounded down.
    In training, `augment` comes first. It takes channels-last bytes, and the samples' draws.
    """

    size: int
    padding: int
    flip: bool
    mean: Sequence[float]
    std: Sequence[float]
    rounds: bool = False
    augment: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None

    def places(self, stored: int, draws: Tensor | None, excess: Tensor) -> Tensor:
        """Each sample's (top, left, mirrored), from its draw; without draws, the centre.

        `excess` is each photo's scaled width less its height, as `Resize` gives it.
        """
        if draws is None and not self.rounds:
            return torch.tensor([(stored - self.size) // 2] * 2 + [0]).repeat(len(excess), 1)
        if draws is None:
            cut = torch.stack([-excess, excess], 1).clamp(min=0).double()
            corners = ((stored - self.size + cut) / 2).round() - (cut / 2).round()
            return F.pad(corners.long(), [0, 1])
        choices = stored + 2 * self.padding - self.size + 1
        top, left = draws // 2 % choices, draws // 2 // choices % choices
        return torch.stack([top - self.padding, left - self.padding, draws % 2 * self.flip], 1)

    def levels(self) -> Tensor:
        """[3, 256]: what each byte of each channel becomes."""
        mean, std = (_floats(values).view(3, 1) for values in (self.mean, self.std))
        return (torch.arange(256) - mean * 255) / (std * 255)

    def __call__(
        self, images: Tensor, draws: Tensor | None = None, excess: Tensor | None = None
    ) -> Tensor:
        if self.augment and draws is not None:
            pixels = self.augment(images.permute(0, 2, 3, 1).numpy(), draws.numpy())
            images = torch.from_numpy(pixels).permute(0, 3, 1, 2)
        excess = torch.zeros(len(images), dtype=torch.int64) if excess is None else excess
        top, left, mirrored = self.places(images.size(2), draws, excess).unbind(1)
        crops = F.pad(images, [self.padding] * 4).unfold(2, self.size, 1).unfold(3, self.size, 1)
        images = crops[torch.arange(len(images)), :, top + self.padding, left + self.padding]
        images[mirrored == 1] = images[mirrored == 1].flip(3)
        values = images.contiguous().float()
        if len(self.mean) == 1:
            values = rgb_to_grayscale(values).round_()
        mean, std = (_floats(v).view(-1, 1, 1) * 255 for v in (self.mean, self.std))
        return values.sub_(mean).div_(std)


class Standardise:
    """Centres features, and divides them all by one number."""

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self.mean, self.std = _floats(mean), _floats(std)
        self.is_identity = not any(mean) and set(std) == {1}

    def __call__(
        self, features: Tensor, draws: Tensor | None = None, excess: Tensor | None = None
    ) -> Tensor:
        values = features.to(torch.float32, copy=True)
        return values if self.is_identity else values.sub_(self.mean).div_(self.std)


Transform = Crop | Standardise
