"""Grey images of more than 8 bits, which Pillow's `convert` would clip."""

from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT

from lit_shift.preprocessing.strips import strips

# Of floats, and of the depths that sensors store in 16 bits without saying which.
WHITES = (1, *(2**bits - 1 for bits in (8, 10, 12, 14, 16)))
DARKEST = 1 / 16  # an image whose brightest value is below this share of white looks black
OUTLIERS = 1e-4  # the share of pixels, at either end, that may be hot or dead

Scale = Callable[[np.ndarray], np.ndarray]


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _tag(image: Image.Image, tag: int, default: object = None) -> object:
    return getattr(image, "tag_v2", {}).get(tag, default)


def _values(strip: Image.Image, image: Image.Image) -> np.ndarray:
    """Pillow has only signed integers of 32 bits."""
    is_unsigned = _tag(image, BITSPERSAMPLE) == (32,) and _tag(image, SAMPLEFORMAT, (1,)) == (1,)
    return np.asarray(strip).view(np.uint32) if is_unsigned else np.asarray(strip)


def extent(image: Image.Image, outliers: float = OUTLIERS) -> tuple[float, float]:
    """The lowest and the highest value, but for that share at either end."""
    ends = []
    for strip in strips(image):
        values = _values(strip, image).ravel()
        if not np.isfinite(values).all():
            raise ValueError("it has pixels that are not finite numbers")
        skip = min(int(np.ceil(outliers * len(values))), len(values) // 100)
        ends += np.partition(values, (skip, -1 - skip))[[skip, -1 - skip]].tolist()
    return min(ends), max(ends)


def _white(low: float, high: float, whites: Sequence[int]) -> int | None:
    """The least that holds these values, unless they would look black under it."""
    white = next((white for white in whites if low >= 0 and high <= white), None)
    return white if white and (high >= DARKEST * white or low == high) else None


def range_of(low: float, high: float) -> list[float] | None:
    """Black and white for a data set with these values. Those that fit no depth are stretched."""
    if white := _white(low, high, WHITES):
        return [0.0, float(white)]
    return [low, high] if low < high else None


def _stretch(black: float, white: float) -> Scale:
    return lambda values: ((values.astype(np.float64) - black) * (255 / (white - black))).round()


def _own_scale(image: Image.Image, low: float, high: float) -> Scale:
    """By the image's values alone."""
    widths = (256, 257) if low >= 0 and high < 2**16 else ()
    if any(not any((_values(s, image) % n).any() for s in strips(image)) for n in widths):
        return lambda values: values // 256  # 8 bits, widened to 16
    whites = [4095] if _tag(image, BITSPERSAMPLE) == (12,) else WHITES[image.mode != "F" :]
    if white := _white(low, high, whites):
        return lambda values: values * (255.0 if white == 1 else 256 / (white + 1))
    if low == high:
        raise ValueError(f"every pixel is {low:g}, which could be black or white")
    return _stretch(low, high)


def _scale(image: Image.Image, grey_range: Sequence[float] | None, outliers: float) -> Scale:
    low, high = extent(image, outliers)
    if not grey_range:
        return _own_scale(image, low, high)
    black, white = grey_range
    if image.mode == "F" and 0 <= low <= high <= 1 and white >= WHITES[1]:
        return _stretch(0, 1)  # shares of white, among counts
    if high - black > 2 * (white - black) or white - low > 2 * (white - black):
        raise ValueError(
            f"its values run from {low:g} to {high:g}, and the model takes {black:g} for black "
            f"and {white:g} for white; scale it to those, or save it with 8 bits"
        )
    return _stretch(black, white)


def to_8_bits(
    image: Image.Image, grey_range: Sequence[float] | None, as_stored: bool
) -> Callable[[Image.Image], Image.Image]:
    """What converts the strips of this image. `as_stored` spares no outlier, and never inverts."""
    scale = _scale(image, grey_range, 0 if as_stored else OUTLIERS)
    zero_is_white = not as_stored and _tag(image, PHOTOMETRIC_INTERPRETATION) == 0

    def convert(strip: Image.Image) -> Image.Image:
        levels = scale(_values(strip, image)).clip(0, 255).astype(np.uint8)
        return Image.fromarray(255 - levels if zero_is_white else levels)

    return convert
