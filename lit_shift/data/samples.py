"""One split of a data set, however it is stored."""

import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from lit_shift._errors import InputError


def content_id(parts: Iterable[Any]) -> int:
    """The first 64 bits of the SHA-256 of these buffers."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return int.from_bytes(digest.digest()[:8], "big", signed=True)


def ids_of_rows(array: np.ndarray) -> np.ndarray:
    return np.fromiter((content_id([row.tobytes()]) for row in array), np.int64, len(array))


class Samples(Protocol):
    @property
    def labels(self) -> Tensor:
        """int64 indices into the classes: one for each sample, or a padded list."""

    @property
    def ids(self) -> np.ndarray:
        """int64, and equal where the samples' contents are."""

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
    file_ids: np.ndarray | None = None  # if each image has a file of its own

    @property
    def ids(self) -> np.ndarray:
        return ids_of_rows(self.images.numpy()) if self.file_ids is None else self.file_ids

    def read(self, indices: Tensor) -> Tensor:
        return self.images[indices]


def check_fraction(fraction: float) -> None:
    if not 0 < fraction < 1:
        raise InputError(f"val_fraction must be above 0 and below 1, got {fraction}")


def split_mask(labels: Tensor, fraction: float, split: str) -> Tensor:
    """Which samples belong to `split`, where `val` has to be held out of the training data.

    It takes the same share of each class, always the same samples, and never a class's last one.
    """
    check_fraction(fraction)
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
