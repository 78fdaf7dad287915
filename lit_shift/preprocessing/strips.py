"""A large image, a strip at a time, so that no step needs a second copy of it."""

from collections.abc import Iterator

from PIL import Image
from PIL.Image import Transpose

STRIP_PIXELS = 1 << 18  # so that each step finds the last one's result in cache
SIDEWAYS = (Transpose.TRANSPOSE, Transpose.ROTATE_270, Transpose.TRANSVERSE, Transpose.ROTATE_90)
# Turns that bring the last row, or the last column, to the top.
BACKWARDS = (Transpose.ROTATE_180, Transpose.FLIP_TOP_BOTTOM, *SIDEWAYS[2:])


def turned_size(image: Image.Image, turn: Transpose | None) -> tuple[int, int]:
    return (image.height, image.width) if turn in SIDEWAYS else image.size


def strips(image: Image.Image, turn: Transpose | None = None) -> Iterator[Image.Image]:
    """The rows of the turned image, from the top. A small one may be the image itself."""
    width, height = turned_size(image, turn)
    rows = max(STRIP_PIXELS // width, 1)
    for top in range(0, height, rows):
        first, end = top, min(top + rows, height)
        if turn in BACKWARDS:
            first, end = height - end, height - first
        box = (first, 0, end, width) if turn in SIDEWAYS else (0, first, width, end)
        strip = image if rows >= height else image.crop(box)
        yield strip if turn is None else strip.transpose(turn)
