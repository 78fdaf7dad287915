"""Which samples a process sees, in which order, and with which random numbers."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DistributedSampler


class EpochSampler(DistributedSampler):
    """Yields (index, draw) pairs; `draw` is the random integer behind the sample's augmentation.

    Both follow from the seed and the epoch alone, so a resumed run, or one on more devices, sees
    the same batches. Training shards are padded to one length, because every process must take
    every step. Evaluation shards are not, so each sample counts once.

    Lightning leaves a DistributedSampler in place, and tells it the epoch.
    """

    def __init__(self, size: int, training: bool, seed: int, world_size: int, rank: int) -> None:
        super().__init__(range(size), world_size, rank, shuffle=training, seed=seed)  # type: ignore[arg-type]
        self.size = size

    def __len__(self) -> int:
        if self.shuffle:
            return self.num_samples
        return len(range(self.rank, self.size, self.num_replicas))

    def drops_last(self, batch_size: int) -> bool:
        """Batch-norm cannot train on a last batch of one once the map has shrunk to a pixel."""
        return self.shuffle and len(self) > batch_size > 1 and len(self) % batch_size == 1

    def pairs(self) -> Tensor:
        order, draws = np.arange(self.size), np.zeros(self.size, np.int64)
        if self.shuffle:
            generator = np.random.default_rng([self.seed, self.epoch])
            order = np.resize(generator.permutation(self.size), self.total_size)
            draws = generator.integers(2**62, size=self.size)
        own = order[self.rank :: self.num_replicas]
        return torch.from_numpy(np.stack([own, draws[own]], 1))

    def __iter__(self) -> Iterator[tuple[int, int]]:
        for piece in self.pairs().split(4096):
            yield from map(tuple, piece.tolist())
