"""What the CPU's and the GPU's programs share; ops/network_shapes.h has the same constants.

A program lists a network's steps, for any size of image. Its tables hold C++ structs, which the
`encode_*` ops make from named fields, and which are opaque here.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

STEM, CONV, COPY = range(3)  # the kinds of step
REGIONS = 4  # the feature maps take turns in this many parts of the workspace

Encoded = list[int]


def table(rows: Sequence[Encoded]) -> Tensor:
    return torch.tensor(rows, dtype=torch.int64, device="cpu")
