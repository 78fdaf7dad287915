"""Which samples a process sees, in which order, and with which random numbers."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DistributedSampler, SequentialSampler


class EpochSampler(DistributedSampler, SequentialSampler):
    """Yields (index, draw) pairs; `draw` is the random integer behind the sample's augmentation.

    Both follow from the seed and the epoch alone, so a resumed run, or one on more devices, sees
    the same batches. Training shards are padded to one length, because every process must take
    every step. Evaluation shards are not, so each sample counts once.

    Lightning leaves a DistributedSampler in place, and tells it the epoch. Under `overfit_batches`
    it leaves only a SequentialSampler, and this one then `repeats` its first epoch.
    """

    def __init__(self, size: int, training: bool, seed: int, world_size: int, rank: int) -> None:
        super().__init__(range(size), world_size, rank, shuffle=training, seed=seed)  # type: ignore[arg-type]
        self.size, self.repeats = size, False
        self.indices = np.arange(size)  # of the samples, which may be some of a split's
        self.skip = 0  # the samples that the next pass leaves out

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
            generator = np.random.default_rng([self.seed, 0 if self.repeats else self.epoch])
            order = np.resize(generator.permutation(self.size), self.total_size)
            draws = generator.integers(2**62, size=self.size)
        own, self.skip = order[self.rank :: self.num_replicas][self.skip :], 0
        return torch.from_numpy(np.stack([self.indices[own], draws[own]], 1))

    def __iter__(self) -> Iterator[tuple[int, int]]:  # type: ignore[override]
        for piece in self.pairs().split(4096):
            yield from map(tuple, piece.tolist())


class Resumable:
    """A loader over an `EpochSampler` that can begin an epoch at any batch, reading none before it.

    A subclass iterates through `counted`. Lightning makes its first iterator before it knows
    the epoch, so nothing may happen until the first batch is asked for.
    """

    sampler: Any
    batch_size: Any
    served = 0  # batches of this epoch
    start: tuple[int, int] | None = None

    def seek(self, epoch: int, batches: int) -> None:
        """If the next pass is of this epoch, it leaves out so many batches."""
        self.start, self.served = (epoch, batches), batches

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.sampler.epoch, "batches": self.served}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.seek(**state)

    def counted(self, batches: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        start, self.start, self.served = self.start, None, 0
        if start and start[0] == self.sampler.epoch:
            self.served, self.sampler.skip = start[1], start[1] * self.batch_size
        for batch in batches():
            self.served += 1
            yield batch
