"""From stored samples to a model's input, a batch at a time.

A transform has two halves. `staged` runs on the host, and gives the samples in their stored type,
with a row of places for each. What `finisher` returns does the rest on any device, without a wait.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.functional import rgb_to_grayscale

Finisher = Callable[[Tensor, Tensor], Tensor]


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

    def staged(
        self, images: Tensor, draws: Tensor | None = None, excess: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if self.augment and draws is not None:
            pixels = self.augment(images.permute(0, 2, 3, 1).numpy(), draws.numpy())
            images = torch.from_numpy(pixels).permute(0, 3, 1, 2)
        excess = torch.zeros(len(images), dtype=torch.int64) if excess is None else excess
        return images, self.places(images.size(2), draws, excess)

    def finisher(self, device: torch.device) -> Finisher:
        mean, std = (_floats(v).view(-1, 1, 1).mul(255).to(device) for v in (self.mean, self.std))

        def finish(images: Tensor, places: Tensor) -> Tensor:
            padded, rows = (
                F.pad(images, [self.padding] * 4),
                torch.arange(len(images), device=device),
            )
            top, left = (places[:, :2] + self.padding).unbind(1)
            images = padded.unfold(2, self.size, 1).unfold(3, self.size, 1)[rows, :, top, left]
            mirrored = places[:, 2] == 1
            if images.is_cpu:
                images[mirrored] = images[mirrored].flip(3)
            elif self.flip:  # the host would wait to learn the size of a mask's selection
                images = torch.where(mirrored.view(-1, 1, 1, 1), images.flip(3), images)
            values = images.contiguous().float()
            if len(self.mean) == 1:
                values = rgb_to_grayscale(values).round_()
            return values.sub_(mean).div_(std)

        return finish

    def __call__(
        self, images: Tensor, draws: Tensor | None = None, excess: Tensor | None = None
    ) -> Tensor:
        return self.finisher(images.device)(*self.staged(images, draws, excess))


class Standardise:
    """Centres features, and divides them all by one number."""

    augment = None

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self.mean, self.std = _floats(mean), _floats(std)
        self.is_identity = not any(mean) and set(std) == {1}

    def places(self, stored: int, draws: Tensor | None, excess: Tensor) -> Tensor:
        return excess.new_empty(len(excess), 0)

    def staged(
        self, features: Tensor, draws: Tensor | None, excess: Tensor
    ) -> tuple[Tensor, Tensor]:
        return features, self.places(features.size(1), draws, excess)

    def finisher(self, device: torch.device) -> Finisher:
        mean, std = self.mean.to(device), self.std.to(device)

        def finish(features: Tensor, places: Tensor) -> Tensor:
            values = features.to(torch.float32, copy=True)
            return values if self.is_identity else values.sub_(mean).div_(std)

        return finish

    def __call__(
        self, features: Tensor, draws: Tensor | None = None, excess: Tensor | None = None
    ) -> Tensor:
        return self.finisher(features.device)(features, torch.empty(0))


Transform = Crop | Standardise
