"""Keeps freed memory in the process, which only a program that owns the process may decide."""

import ctypes
import os
import platform

import torch
from PIL import Image

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Otherwise glibc returns large tensors to the system, and each step faults them in anew."""
    chosen = "GLIBC_TUNABLES" in os.environ or any(key.startswith("MALLOC_") for key in os.environ)
    if platform.libc_ver()[0] == "glibc" and not chosen:
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def keep_freed_images() -> None:
    """Pillow allocates in blocks of 16 MB, of which a thread that decodes a phone photo needs 4."""
    if "PILLOW_BLOCKS_MAX" not in os.environ:
        Image.core.set_blocks_max(4 * torch.get_num_threads())
