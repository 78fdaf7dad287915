"""`sparse_linear` for a top-k on the CPU, which rules most classes out from rows of 8 bits."""

from typing import NamedTuple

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
        rounded = ByteRows(
            weight.new_empty(weight.shape, dtype=torch.int8), weight.new_empty(len(weight))
        )
        size = max(PIECE // 8 // weight.size(1), 1)
        for rows, levels, steps in zip(*(t.split(size) for t in (weight, *rounded)), strict=True):
            rows = rows - centre
            steps.copy_(rows.abs().amax(1).clamp_(min=1e-30) / 127)
            levels.copy_(rows.div_(steps[:, None]).round_().nan_to_num_(0, 0, 0))
        return rounded


def screened_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, rounded: ByteRows, active: Tensor, k: int
) -> Tensor:
    """The active classes' logits, with -inf for most that are not among a sample's `k` highest.

    All is float32 and contiguous. There are no gradients.
    """
    out = x.new_empty(active.shape)
    native.kernels(x).screened_linear(x, weight, bias, *rounded, active, k, out)
    return out
