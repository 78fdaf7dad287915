"""Whether real layers may be bypassed by a fused op, and the bookkeeping that they would do.

A fused op stands in for layers only while they are unmodified. Once one is hooked, pruned,
replaced or reconfigured, its owner calls them one by one, so that the change has its effect.
"""

from collections.abc import Sequence
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor, nn

from lit_shift import native
from lit_shift._torch_private import (
    foreach_add_,
    foreach_lerp_,
    foreach_mul,
    has_global_hooks,
    has_hooks,
)
from lit_shift.functional.batch_norm import cast_each

Layer = TypeVar("Layer", bound=nn.Module)


def is_fusable_input(x: Tensor) -> bool:
    """Whether there are kernels for `x`, it is a batch of maps, and no global hook is set."""
    return native.has_kernels(x) and x.dim() == 4 and x.numel() > 0 and not has_global_hooks()


def wanted_dtype(x: Tensor) -> torch.dtype:
    """The type in which a plain convolution would take `x`."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def to_kernel_dtype(x: Tensor) -> Tensor:
    """The input in the type that the kernels work in: on a GPU, that of autocast."""
    return x.to(native.compute_dtype(x, wanted_dtype(x)))


def is_unmodified(layer: nn.Module, kind: type[Layer]) -> TypeGuard[Layer]:
    """Whether the layer has exactly this class, no hooks, and the class's own `forward`."""
    return type(layer) is kind and not (has_hooks(layer) or "forward" in layer.__dict__)


def _accepts_input(weight: Tensor, x: Tensor) -> bool:
    """Whether the kernels take the weight's type, and its layer would take `x`."""
    return (
        weight.device == x.device
        and (weight.dtype == torch.float32 or native.compute_dtype(x, weight.dtype) == weight.dtype)
        and (weight.dtype == x.dtype or torch.is_autocast_enabled(x.device.type))
    )


def is_fusable_conv(conv: nn.Conv2d, size: int, stride: int, groups: int, x: Tensor) -> bool:
    """Whether it is unmodified, has no bias and this geometry, and takes a tensor like `x`."""
    return (
        is_unmodified(conv, nn.Conv2d)
        and conv.bias is None
        and _accepts_input(conv.weight, x)
        and (conv.kernel_size, conv.stride, conv.groups) == ((size, size), (stride, stride), groups)
        and (conv.padding, conv.dilation) == ((size // 2, size // 2), (1, 1))
        and conv.padding_mode == "zeros"
    )


def is_fusable_norm(norm: nn.BatchNorm2d, conv: nn.Conv2d, count: int) -> bool:
    """Whether it is unmodified, affine, and tracks statistics, in a dtype that suits `conv`.

    `count` is the number of values per channel. Training on just one is left to the layer's error.
    """
    return (
        is_unmodified(norm, nn.BatchNorm2d)
        and (weight := norm.weight) is not None
        and norm.bias is not None
        and (weight.dtype == torch.float32 or weight.dtype == conv.weight.dtype)
        and norm.track_running_stats
        and (mean := norm.running_mean) is not None
        and mean.dtype == weight.dtype
        and (count > 1 or not norm.training)
    )


def running_stats(norm: nn.BatchNorm2d) -> Tensor | None:
    """[2, channels]: the running mean and variance, or None where the batch's are used."""
    if norm.training:
        return None
    assert norm.running_mean is not None
    assert norm.running_var is not None
    return torch.stack([norm.running_mean, norm.running_var])


def update_running_stats(batch_stats: Sequence[tuple[Any, Tensor, int]]) -> None:
    """Does for all layers at once what each `BatchNorm2d` does in training.

    An item is the layer, the batch's mean and biased variance, and the values per channel.
    """
    rows: list[tuple] = []
    for norm, stats, count in batch_stats:
        if norm.training:
            buffers = (norm.num_batches_tracked, norm.running_mean, norm.running_var)
            rows.append((*buffers, *stats.unbind(), count / (count - 1), norm.momentum))
    if not rows:
        return
    batches, means, variances, new_means, biased, corrections, momenta = map(
        list, zip(*rows, strict=True)
    )
    foreach_add_(batches, 1)
    running, new = means + variances, [*new_means, *foreach_mul(biased, corrections)]
    new = cast_each(new, [old.dtype for old in running])
    if momenta[0] is not None and momenta == momenta[:1] * len(momenta):
        foreach_lerp_(running, new, momenta[0])
    else:
        for old, value, momentum, seen in zip(running, new, momenta * 2, batches * 2, strict=True):
            old.lerp_(value, 1 / seen if momentum is None else momentum)
