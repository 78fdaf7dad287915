"""A shift as the kernels take it; `Shift` in ops/shift_shapes.h describes both forms."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from itertools import accumulate, chain, pairwise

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
    """int32 rows of four: each channel's reach, and then the readers."""
    pixels, offsets = height * width, _offsets(channels, height, width, moves, roll).tolist()
    length = channels * pixels
    if not 0 < length < 2**31:
        raise ValueError(f"on a GPU, a sample must have 1 to 2^31 - 1 elements, got {length}")
    starts = [divmod((c * pixels + offset) % length, pixels) for c, offset in enumerate(offsets)]
    read_by: list[list[tuple[int, ...]]] = [[] for _ in range(channels)]
    for c, (channel, pixel) in enumerate(starts):
        read_by[channel].append((c, -pixel, pixel, pixels))
        read_by[(channel + 1) % channels].append((c, pixels - pixel, 0, pixel))
    edges = pairwise(accumulate(map(len, read_by), initial=0))
    rows = [*((*start, *own) for start, own in zip(starts, edges, strict=True)), *chain(*read_by)]
    # While torch.compile warms a CUDA graph up, it takes what its thread allocates into a pool, and
    # later reuses that. Another thread's tensor is outside it, and outside any dispatch mode.
    with ThreadPoolExecutor(1) as other:
        return other.submit(torch.tensor, rows, dtype=torch.int32, device=device).result()
