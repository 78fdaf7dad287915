"""Batch-norm inside the fused ops.

Its `stats` are a [2, channels] tensor of means and biased variances. An op that is given none
measures the batch's. Either way it returns those it used, in float32.

The kernels take parameters, and give their gradients, in float32 too. 16-bit ones are converted on
the way, all in one launch.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift import native


def batch_norm_reference(
    x: Tensor, gamma: Tensor, beta: Tensor, stats: Tensor | None, eps: float
) -> Tensor:
    mean, variance = (None, None) if stats is None else stats.to(gamma.dtype)
    return F.batch_norm(x, mean, variance, gamma, beta, training=stats is None, eps=eps)


def stats_for(weight: Tensor, given: Tensor | None) -> Tensor:
    """A copy of the given statistics, or room for measured ones."""
    if given is None:
        return weight.new_empty(2, weight.size(0), dtype=torch.float32)
    return given.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def room_for_memo(
    x: Tensor, weight: Tensor, groups: int, size: Sequence[int], given: Tensor | None
) -> Tensor:
    """What a first layer, whose output has this size, keeps for its gradient; see `ConvNormOf`."""
    if native.on_gpu(x):
        return x.new_empty(x.size(0), weight.size(0), *size)
    depth = weight.shape[1:].numel()
    return weight.new_empty(groups + weight.size(0), depth if given is None else 0)


def dense(*tensors: Tensor) -> list[Tensor]:
    return [tensor.contiguous() for tensor in tensors]


def room_for_grads(*tensors: Tensor, dtype: torch.dtype | None = None) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape, dtype=dtype) for tensor in tensors]


def converted(tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    """Dense, and each in its type."""
    results = dense(*tensors)
    groups: dict[tuple[torch.dtype, torch.dtype], list[int]] = {}
    for i, (tensor, dtype) in enumerate(zip(tensors, dtypes, strict=True)):
        if tensor.dtype != dtype:
            groups.setdefault((tensor.dtype, dtype), []).append(i)
            results[i] = tensor.new_empty(tensor.shape, dtype=dtype)
    for group in groups.values():
        torch._foreach_copy_([results[i] for i in group], [tensors[i] for i in group])
    return results


def widened(*parameters: Tensor) -> list[Tensor]:
    """Dense, and float32 in place of 16 bits."""
    return converted(
        parameters, [torch.float32 if p.itemsize == 2 else p.dtype for p in parameters]
    )
