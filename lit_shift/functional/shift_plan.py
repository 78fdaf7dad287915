"""A shift as the kernels take it; `Shift` in ops/shift_shapes.h describes both forms."""

from collections.abc import Sequence
from functools import cache, lru_cache

import torch
from torch import Tensor

from lit_shift import native
from lit_shift.functional.moves import channel_offsets


def kernel_offsets(x: Tensor, channels: int, moves: Sequence[int], roll: int) -> Tensor:
    """For a map of these channels, with the plane size and device of `x`."""
    if x.dim() != 4:
        raise ValueError(f"expected a [batch, channels, height, width] map, got {list(x.shape)}")
    shift = (channels, x.size(2), x.size(3), tuple(moves), roll)
    return _plan(x.device, *shift) if native.on_gpu(x) else _offsets(*shift)


@lru_cache(maxsize=512)
def _offsets(channels: int, height: int, width: int, moves: tuple[int, ...], roll: int) -> Tensor:
    """Validated, and at most a sample long."""
    if not moves or len(moves) % 2 or channels % (len(moves) // 2):
        raise ValueError(f"moves {moves} are not (dy, dx) pairs that divide {channels} channels")
    plane = torch.empty(0, 0, height, width, device="cpu")
    return channel_offsets(plane, channels, list(moves), roll).fmod(
        max(channels * height * width, 1)
    )


# A captured CUDA graph keeps a plan's address, so none is ever dropped. Each is a few kilobytes.
@cache
def _plan(
    device: torch.device, channels: int, height: int, width: int, moves: tuple[int, ...], roll: int
) -> Tensor:
    """int32 rows of four: each channel's reach, and then the strays."""
    pixels, offsets = height * width, _offsets(channels, height, width, moves, roll)
    length = channels * pixels
    if not 0 < length < 2**31:
        raise ValueError(f"on a GPU, a sample must have 1 to 2^31 - 1 elements, got {length}")
    read = (torch.arange(length, device="cpu").view(channels, pixels) + offsets[:, None]) % length
    readers = read.flatten().bincount(minlength=length)
    # A channel's own pixels are its first run of sole readers.
    sole = readers[read] == 1
    begun = sole.cumsum(1) > 0
    own = sole & ((begun & ~sole).cumsum(1) == 0)
    begin = (~begun).sum(1)
    reaches = torch.stack([read[:, 0] // pixels, read[:, 0] % pixels, begin, begin + own.sum(1)], 1)

    shared, unread = (~own).nonzero(), (readers == 0).nonzero()
    strays = torch.full((len(shared) + len(unread), 4), -1, device="cpu")
    strays[:, 0] = torch.cat([read[~own], unread[:, 0]])
    strays[: len(shared), 1:3] = shared
    return torch.cat([reaches, strays[strays[:, 0].argsort(stable=True)]]).int().to(device)
