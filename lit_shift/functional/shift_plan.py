"""A shift as the kernels take it; `ShiftOffsets` in ops/shift_shapes.h describes both forms."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache

import torch
from torch import Tensor

from lit_shift import native
from lit_shift.functional.moves import channel_offsets


def kernel_offsets(x: Tensor, channels: int, moves: Sequence[int], roll: int) -> Tensor:
    """The kernels' `offsets` for a map of these channels, with the plane size and device of `x`."""
    if x.dim() != 4:
        raise ValueError(f"expected a [batch, channels, height, width] map, got {list(x.shape)}")
    shift = (channels, x.size(2), x.size(3), tuple(moves), roll)
    return _plan(x.device, *shift) if native.uses_cuda_kernels(x) else _offsets(*shift)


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
    """The tables of ops/cuda/shift/plan.h, which are opaque here."""
    offsets = _offsets(channels, height, width, moves, roll).tolist()
    words = native.kernels(device).plan_shift(offsets, pixels=height * width)
    # While torch.compile warms a CUDA graph up, it takes what its thread allocates into a pool, and
    # later reuses that. Another thread's tensor is outside it, and outside any dispatch mode.
    with ThreadPoolExecutor(1) as other:
        return other.submit(torch.tensor, words, dtype=torch.int64, device=device).result()
