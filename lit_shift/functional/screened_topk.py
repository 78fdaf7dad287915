"""The highest of `sparse_linear`'s logits on the CPU, with most classes ruled out in 8 bits."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_shift import native
from lit_shift.functional.wta_hash import CHUNK_ELEMENTS


class Int8Rows(NamedTuple):
    """A weight's row, less a common row, is within `scales / 2` of `scales * quantized`."""

    quantized: Tensor
    scales: Tensor

    @staticmethod
    def of(weight: Tensor, centre: Tensor) -> "Int8Rows":
        # NumPy asks for huge pages, without which each scattered row costs a miss in the TLB.
        quantized = torch.from_numpy(np.empty(weight.shape, np.int8))
        int8_rows = Int8Rows(quantized, weight.new_empty(len(weight)))
        size = max(CHUNK_ELEMENTS // 8 // weight.size(1), 1)
        for rows, quantized, scales in zip(
            *(t.split(size) for t in (weight, *int8_rows)), strict=True
        ):
            rows = rows - centre
            scales.copy_(rows.abs().amax(1).clamp_(min=1e-30) / 127)
            quantized.copy_(rows.div_(scales[:, None]).round_().nan_to_num_(0, 0, 0))
        return int8_rows


def screened_topk(
    x: Tensor, weight: Tensor, bias: Tensor | None, int8_rows: Int8Rows, active: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    """The `k` highest logits among the active classes, and those classes.

    All is float32 and contiguous. There are no gradients.
    """
    shape = x.size(0), k
    values, classes = x.new_empty(shape), active.new_empty(shape)
    native.kernels(x).screened_topk(x, weight, bias, *int8_rows, active, values, classes)
    return values, classes
