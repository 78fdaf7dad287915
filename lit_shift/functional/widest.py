"""The type for sums whose order must not show in a float32 result."""

import torch
from torch import Tensor

WITHOUT_FLOAT64 = {"mps"}


def widest(like: Tensor) -> torch.dtype:
    return torch.float32 if like.device.type in WITHOUT_FLOAT64 else torch.float64
