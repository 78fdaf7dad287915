"""What follows from a head's seed. Stored settings depend on these results, so they never change.

The generator is SplitMix64, which no library's release can alter.
"""

import math

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

_COORDINATES, _ORDER, _DRAWS, _ROTATION = 0, 1, 2, 3


def splitmix64(seed: int, count: int) -> np.ndarray:
    z = np.uint64(seed) + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def _stream(seed: int, purpose: int, count: int) -> np.ndarray:
    return splitmix64(int(splitmix64(seed, purpose + 1)[purpose]), count)


def coordinates(seed: int, width: int, sections: int, window: int) -> Tensor:
    """[sections, window]: the features that each section compares.

    They are cut from random permutations, so every feature is used about equally often.
    """
    per_round = width // window
    rounds = -(-sections // per_round)
    keys = _stream(seed, _COORDINATES, rounds * width).reshape(rounds, width)
    windows = keys.argsort(1, kind="stable")[:, : per_round * window].reshape(-1, window)
    return torch.from_numpy(windows[:sections].astype(np.int32))


def class_order(seed: int, classes: int) -> tuple[int, int]:
    """A multiplier and an offset with which `(n * multiplier + offset) % classes` permutes."""
    multiplier, offset = (int(value) % classes for value in _stream(seed, _ORDER, 2))
    while math.gcd(multiplier, classes) != 1:
        multiplier += 1
    return multiplier % classes, offset


def rotation(seed: int, size: int) -> Tensor:
    """An orthogonal matrix, drawn uniformly."""
    uniform = ((_stream(seed, _ROTATION, size * size) >> np.uint64(11)) + 0.5) / 2**53
    q, r = torch.linalg.qr(torch.special.ndtri(torch.from_numpy(uniform)).view(size, size).float())
    return q * r.diagonal().sign()


def sampling_seed(seed: int) -> int:
    """The seed of the first sample's draws, which differs between processes."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    return int(_stream(seed, _DRAWS, rank + 1)[rank]) >> 32
