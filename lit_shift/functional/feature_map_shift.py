"""The paper's baseline: the moves of address shift, with zero padding. It copies the map."""

import torch
import torch.nn.functional as F
from torch import Tensor


def feature_map_shift(x: Tensor, moves: list[int], widths: list[int]) -> Tensor:
    """`moves` has a (dy, dx) pair for each slice of channels, and `widths` their sizes."""
    pieces = []
    for i, piece in enumerate(x.split(widths, 1)):
        dy, dx = moves[2 * i], moves[2 * i + 1]
        padded = F.pad(piece, [max(-dx, 0), max(dx, 0), max(-dy, 0), max(dy, 0)])
        pieces.append(padded.narrow(2, max(dy, 0), x.size(2)).narrow(3, max(dx, 0), x.size(3)))
    return torch.cat(pieces, 1)
