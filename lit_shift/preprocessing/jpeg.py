"""Decodes a colour JPEG into a tensor, where the kernels can scale it."""

import numpy as np
import torch
from PIL import Image, JpegImagePlugin
from torch import Tensor

from lit_shift.native.backend import has_built_cpu_kernels


def suits_kernel(file: Image.Image) -> bool:
    # Pillow 13 opens a file that ends before its pixels, and refuses it only if it has no memory.
    is_jpeg = isinstance(file, JpegImagePlugin.JpegImageFile) and bool(file.tile)
    return is_jpeg and file.mode == "RGB" and has_built_cpu_kernels()


def decoded(file: Image.Image) -> Tensor | None:
    """[height, width, 4], of a file that we opened and have not loaded. None leaves it to Pillow.

    Pillow decodes into the memory that an image already has. NumPy's is in huge pages, which saves
    a third of a large photo's time.
    """
    pixels = np.zeros((file.height, file.width, 4), np.uint8)
    file.im = memory = Image.frombuffer("RGBX", file.size, pixels, "raw", "RGBX", 0, 1).im
    file.load()
    return torch.from_numpy(pixels) if file.im is memory else None  # Pillow 10 makes its own
