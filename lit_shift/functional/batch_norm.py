"""Batch-norm inside the fused ops.

Its `stats` are a [2, channels] tensor of means and biased variances. An op that is given no
`running_stats` uses the batch's. Either way it returns those it used, in float32.

The kernels take parameters, and give their gradients, in float32 too. 16-bit ones are converted on
the way, all in one launch.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift import native
from lit_shift._torch_private import foreach_copy_


def batch_norm_reference(
    x: Tensor, gamma: Tensor, beta: Tensor, running_stats: Tensor | None, eps: float
) -> Tensor:
    mean, variance = (None, None) if running_stats is None else running_stats.to(gamma.dtype)
    return F.batch_norm(x, mean, variance, gamma, beta, training=running_stats is None, eps=eps)


def allocate_stats(weight: Tensor, running_stats: Tensor | None) -> Tensor:
    """A copy of the running statistics, or an empty tensor for the batch's."""
    if running_stats is None:
        return weight.new_empty(2, weight.size(0), dtype=torch.float32)
    return running_stats.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def allocate_saved(
    x: Tensor,
    weight: Tensor,
    groups: int,
    size: Sequence[int],
    running_stats: Tensor | None,
    spare: int = 0,
) -> Tensor:
    """What a first layer, whose output has this size, saves for its backward pass.

    Its content depends on the device; see `ConvBnOf` in ops/shift_operands.h. Under batch
    statistics, the CPU's ends with room for `spare` more values.
    """
    if native.uses_cuda_kernels(x):
        return x.new_empty(x.size(0), weight.size(0), *size)
    depth = weight.shape[1:].numel()
    rows = groups + weight.size(0)
    if running_stats is not None:
        return weight.new_empty(rows, 0)
    return weight.new_empty(rows + -(-spare // depth), depth)


def allocate_grads(*tensors: Tensor, dtype: torch.dtype | None = None) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape, dtype=dtype) for tensor in tensors]


def cast_each(tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    """Contiguous, and each in its type."""
    results = [tensor.contiguous() for tensor in tensors]
    groups: dict[tuple[torch.dtype, torch.dtype], list[int]] = {}
    for i, (tensor, dtype) in enumerate(zip(tensors, dtypes, strict=True)):
        if tensor.dtype != dtype:
            groups.setdefault((tensor.dtype, dtype), []).append(i)
            results[i] = tensor.new_empty(tensor.shape, dtype=dtype)
    for group in groups.values():
        foreach_copy_([results[i] for i in group], [tensors[i] for i in group])
    return results


def as_float32(*parameters: Tensor) -> list[Tensor]:
    """Contiguous, and float32 in place of 16 bits."""
    return cast_each(
        parameters, [torch.float32 if p.itemsize == 2 else p.dtype for p in parameters]
    )
