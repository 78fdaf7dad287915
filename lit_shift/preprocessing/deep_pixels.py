"""Grey images of more than 8 bits, which Pillow's `convert` would clip."""

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import BITSPERSAMPLE, SAMPLEFORMAT

DEPTHS = (8, 10, 12, 14, 16)  # sensors store all of these in 16 bits, and do not say which
DARKEST = 1 / 16  # an image whose brightest value is below this share of white looks black


def to_8_bits(image: Image.Image) -> Image.Image:
    """White is 1 for floats up to 1, and otherwise the top of the least depth that holds them.

    Values that fit no depth, or would look black in it, are stretched from lowest to highest.
    """
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if tags.get(BITSPERSAMPLE) == (32,) and tags.get(SAMPLEFORMAT, (1,)) == (1,):
        values = values.view(np.uint32)  # Pillow has only signed integers of this size
    low, high = float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        raise ValueError("it has pixels that are not finite numbers")
    if low >= 0 and high < 2**16 and not ((values % 257).any() and (values % 256).any()):
        return Image.fromarray((values // 256).astype(np.uint8))  # 8 bits, widened to 16
    depths = (12,) if tags.get(BITSPERSAMPLE) == (12,) else DEPTHS
    scales = {2**bits - 1: 2.0 ** (8 - bits) for bits in depths}
    if image.mode == "F":
        scales = {1: 255.0, **scales}
    white = next((white for white in scales if low >= 0 and high <= white), None)
    if white and (high >= DARKEST * white or low == high):
        levels = values * scales[white]
    elif low < high:
        levels = ((values.astype(np.float64) - low) * (255 / (high - low))).round()
    else:
        raise ValueError(f"every pixel is {low:g}, which could be black or white")
    return Image.fromarray(levels.astype(np.uint8))
