"""The highest of `sparse_linear`'s logits on the CPU, with most classes ruled out in 8 bits."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_shift import native
from lit_shift.functional.wta_hash import PIECE


class ByteRows(NamedTuple):
    """Row n of a weight, less a common row, is within half a step of `steps[n] * bytes[n]`."""

    bytes: Tensor
    steps: Tensor

    @staticmethod
    def of(weight: Tensor, centre: Tensor) -> "ByteRows":
        # NumPy asks for huge pages, without which each scattered row costs a miss in the TLB.
        levels = torch.from_numpy(np.empty(weight.shape, np.int8))
        rounded = ByteRows(levels, weight.new_empty(len(weight)))
        size = max(PIECE // 8 // weight.size(1), 1)
        for rows, levels, steps in zip(*(t.split(size) for t in (weight, *rounded)), strict=True):
            rows = rows - centre
            steps.copy_(rows.abs().amax(1).clamp_(min=1e-30) / 127)
            levels.copy_(rows.div_(steps[:, None]).round_().nan_to_num_(0, 0, 0))
        return rounded


def screened_topk(
    x: Tensor, weight: Tensor, bias: Tensor | None, rounded: ByteRows, active: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """The `k` highest logits among the active classes, and those classes.

    All is float32 and contiguous. There are no gradients.
    """
    shape = x.size(0), k
    values, classes = x.new_empty(shape), active.new_empty(shape)
    native.kernels(x).screened_topk(x, weight, bias, *rounded, active, values, classes)
    return values, classes
