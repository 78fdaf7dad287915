"""Memory for a large tensor that a step makes anew."""

import ctypes
import mmap
from collections.abc import Sequence

from torch import Tensor

HUGE_PAGE = 1 << 21


def new_large(like: Tensor, shape: Sequence[int]) -> Tensor:
    """`new_empty`, on huge pages where Linux has them.

    glibc maps such a block afresh each time, and faulting in its small pages takes several times
    as long as filling them.
    """
    out = like.new_empty(shape)
    if out.is_cpu and out.nbytes > 2 * HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -out.data_ptr() % HUGE_PAGE
        start, size = ctypes.c_void_p(out.data_ptr() + skipped), out.nbytes - skipped
        ctypes.CDLL(None).madvise(
            start, ctypes.c_size_t(size - size % HUGE_PAGE), mmap.MADV_HUGEPAGE
        )
    return out
