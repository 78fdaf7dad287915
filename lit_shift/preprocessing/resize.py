"""From an image of any shape to the square of bytes that is stored or cropped."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from lit_shift import native
from lit_shift.preprocessing import jpeg
from lit_shift.preprocessing.choices import INTERPOLATION_NAMES
from lit_shift.preprocessing.images import (
    UPRIGHT,
    ImageSource,
    in_srgb,
    opened,
    orientation_of,
    to_tensor,
    upright_rgb,
)
from lit_shift.preprocessing.strips import turned_size

INTERPOLATIONS = {name: Image.Resampling[name.upper()] for name in INTERPOLATION_NAMES}
CROP_MODES = ("center", "squash", "square")
MOST_ASPECT = 32  # beyond it only the centre is scaled, which bounds the memory
Size = tuple[int, int]


class Plan(NamedTuple):
    """The `box` of an image is scaled to `size`, and the square is taken at `corner`."""

    box: tuple[float, float, float, float]
    size: Size
    corner: Size


def _is_tall(size: Size, scaled: Size) -> bool:
    return size[1] - scaled[1] > 2 * max(size[0] - scaled[0], 0)


def _scaled(
    strips: Iterator[Image.Image],
    size: Size,
    scaled: Size,
    method: Image.Resampling,
    box: tuple[float, float, float, float],
) -> Image.Image:
    """`Image.resize` of the whole, to the byte.

    It scales the rows first, which can be done strip by strip; but in Pillow 13 not those of a tall
    image, whose strips are therefore joined as they are.
    """
    first = next(strips)
    if first.size == size:
        return first.resize(scaled, method, box)
    is_tall = _is_tall(size, scaled)
    (left, top, right, bottom), width = box, size[0] if is_tall else scaled[0]
    joined, row = Image.new("RGB", (width, size[1])), 0
    for strip in itertools.chain([first], strips):
        if not is_tall:
            strip = strip.resize((width, strip.height), method, (left, 0, right, strip.height))
        joined.paste(strip, (0, row))
        row += strip.height
    return joined.resize(scaled, method, box if is_tall else (0, top, width, bottom))


class Resize(NamedTuple):
    """`center` and `squash` give timm's pixels, byte for byte. `square` is format 1's rule.

    | `crop_mode` | Scales | Keeps |
    | `center` | the shorter side to `image_size` | the central square |
    | `squash` | both sides | everything |
    | `square` | the central square, from a JPEG that is decoded at a reduced scale | that |
    """

    image_size: int
    interpolation: str = "bilinear"
    crop_mode: str = "center"
    colour: str = "srgb"
    grey_range: list[float] | None = None

    def __call__(self, source: ImageSource, exact: bool = True) -> tuple[Tensor, int]:
        """The square, [3, image_size, image_size], and the scaled width less the scaled height.

        `Crop` needs that difference to round a central crop's place as torchvision does. Unless
        `exact`, a large JPEG is decoded at a reduced scale, which is several times faster.
        """
        size = self.image_size
        with opened(source) as file:
            if file is not source and (self.crop_mode == "square" or not exact):
                file.draft(None, (2 * size, 2 * size))
            if file is not source and self.colour == "srgb":
                # Pillow maps a raw TIFF that has a name, and scrambles one that lies sideways.
                vars(file)["filename"] = ""
            found = None if file is source else self._by_kernel(file)
            square, (width, height) = found or self._by_pillow(file)
            return in_srgb(square, file, self.colour).permute(2, 0, 1), width - height

    def _plan(self, width: int, height: int) -> Plan:
        size, (short, long) = self.image_size, sorted((width, height))
        box: Any = (0, 0, width, height)
        if self.crop_mode == "squash":
            scaled = size, size
        elif self.crop_mode == "square" or long > MOST_ASPECT * short:
            left, top = (width - short) / 2, (height - short) / 2
            scaled, box = (size, size), (left, top, left + short, top + short)
        else:
            scaled = int(size * width / short), int(size * height / short)
        corner = round((scaled[0] - size) / 2), round((scaled[1] - size) / 2)
        return Plan(box, scaled, corner)

    def _by_pillow(self, file: Image.Image) -> tuple[Tensor, Size]:
        size, strips = upright_rgb(file, self.colour, self.grey_range)
        box, scaled, (left, top) = self._plan(*size)
        image = _scaled(strips, size, scaled, INTERPOLATIONS[self.interpolation], box)
        square = image.crop((left, top, left + self.image_size, top + self.image_size))
        return to_tensor(square), scaled

    def _by_kernel(self, file: Image.Image) -> tuple[Tensor, Size] | None:
        """The same bytes. A tall image is left to Pillow, whose releases differ on it."""
        if not jpeg.suits_kernel(file):
            return None
        orientation = orientation_of(file)
        plan = self._plan(*(size := turned_size(file, UPRIGHT.get(orientation))))
        if _is_tall(size, plan.size) or (pixels := jpeg.decoded(file)) is None:
            return None
        square = pixels.new_empty(self.image_size, self.image_size, 3)
        native.kernels().resize_image(pixels, orientation, self.interpolation, *plan, square)
        return square, plan.size

    def batch(self, sources: Iterable[ImageSource], exact: bool = True) -> tuple[Tensor, Tensor]:
        return stacked(self(source, exact) for source in sources)


def stacked(results: Iterable[tuple[Tensor, int]]) -> tuple[Tensor, Tensor]:
    """The squares and the differences that `Resize` gave, as a batch. It stays channels-last."""
    squares, excess = zip(*results, strict=True)
    pixels = torch.stack([square.permute(1, 2, 0) for square in squares])
    return pixels.permute(0, 3, 1, 2), torch.tensor(excess)
