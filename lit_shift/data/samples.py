"""One split of a data set, however it is stored."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from lit_shift._errors import InputError


class Samples(Protocol):
    @property
    def labels(self) -> Tensor:
        """int64 indices into the classes."""

    def read(self, indices: Tensor) -> Tensor:
        """Square uint8 images, [count, 3, size, size], or features, [count, width]."""


def read_with_excess(samples: Samples, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Also what `Resize` cut from each photo, which is nothing for other samples."""
    if read := getattr(samples, "read_with_excess", None):
        return read(indices)
    return samples.read(indices), torch.zeros_like(indices)


class Split(NamedTuple):
    """Images in memory."""

    images: Tensor
    labels: Tensor
    classes: list[str]

    def read(self, indices: Tensor) -> Tensor:
        return self.images[indices]


def split_mask(labels: Tensor, fraction: float, split: str) -> Tensor:
    """Which samples belong to `split`, where `val` has to be held out of the training data.

    It takes the same share of each class, always the same samples, and never a class's last one.
    """
    if not 0 < fraction < 1:
        raise InputError(f"val_fraction must be above 0 and below 1, got {fraction}")
    # RandomState's stream is frozen across NumPy's releases.
    shuffled = torch.from_numpy(np.random.RandomState(0).permutation(len(labels)))
    grouped, counts = shuffled[labels[shuffled].argsort(stable=True)], labels.bincount()
    places = torch.arange(len(labels)) - (counts.cumsum(0) - counts)[labels[grouped]]
    taken = (counts * fraction).round().clamp(min=1).minimum(counts - 1)
    if not taken.gt(0).any():
        raise InputError("there is no validation split, and no class has two samples to make one")
    mask = torch.zeros(len(labels), dtype=torch.bool)
    mask.index_fill_(0, grouped[places < taken[labels[grouped]]], True)
    return mask if split == "val" else ~mask
