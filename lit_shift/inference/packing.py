"""Weights in the order in which the kernels read them; `PackedProduct` in ops/ has the layout."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

PACKED_CHANNELS, LINE_WORDS = 6, 16


class Layer(NamedTuple):
    """As in ops/cpu/network/program.h."""

    row: int = 0
    depth: int = 0
    channels: int = 0
    weights: int = 0


class Packer:
    def __init__(self) -> None:
        self.pieces: list[Tensor] = []
        self.size = 0

    def add(self, row: int, weight: Tensor, bias: Tensor, per_word: int) -> Layer:
        """`weight` has a column for each channel of the words that it reads."""
        words = weight.bfloat16().contiguous().view(torch.float32) if per_word == 2 else weight
        bits = torch.cat([bias[:, None], words], 1).view(torch.int32)
        bits = F.pad(bits, [0, 0, 0, -len(bits) % PACKED_CHANNELS])
        self.pieces.append(bits.unflatten(0, (-1, PACKED_CHANNELS)).mT.flatten())
        self.size += bits.numel()
        return Layer(row, words.size(1), len(words), self.size - bits.numel())

    def weights(self) -> Tensor:
        return F.pad(torch.cat(self.pieces), [0, LINE_WORDS]).view(torch.float32)
