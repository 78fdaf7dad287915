"""Image files as a viewer shows them: upright 8-bit RGB, with white behind what is clear."""

import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from lit_shift._errors import InputError
from lit_shift.preprocessing.deep_pixels import DARKEST, to_8_bits
from lit_shift.preprocessing.pixel_limit import raised_limit

ImageSource = Path | Image.Image
HEIF_EXTENSIONS = (".heic", ".heif", ".hif")
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@cache
def _reads_heif() -> bool:
    try:
        plugin = importlib.import_module("pillow_heif")
    except ImportError:
        return False
    plugin.register_heif_opener()
    return True


@contextmanager
def opened(source: ImageSource) -> Iterator[Image.Image]:
    """Whatever fails within becomes an error that names the file. A caller's image stays open."""
    is_image = isinstance(source, Image.Image)
    name = (getattr(source, "filename", "") or "in memory") if is_image else source
    needs_plugin = not _reads_heif() and str(name).lower().endswith(HEIF_EXTENSIONS)
    open_it: Any = nullcontext if is_image else Image.open
    try:
        with raised_limit as limit, open_it(source) as image:
            if limit and image.width * image.height > limit:
                raise Image.DecompressionBombError
            yield image
    except (InputError, MemoryError):
        raise
    except Exception as error:  # a damaged file can make a decoder raise anything
        cause = str(error)
        if isinstance(error, Image.DecompressionBombError):
            cause = f"it has more than {limit:,} pixels"
        elif isinstance(error, Image.UnidentifiedImageError) and needs_plugin:
            cause = "HEIC needs the extra `heic`: pip install pillow-heif"
        raise InputError(f"cannot read the image {name}: {cause}") from error


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Reads the one tag. `exif_transpose` also writes the others back, and fails on odd ones."""
    try:
        return UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # the pixels do not depend on it
        return None


def upright_rgb(image: Image.Image) -> Image.Image:
    is_16_bit = re.search(r";16[BLN]", str(getattr(image, "tile", ""))[:200])
    image.load()  # which turns a TIFF upright
    turn = _turn(image)
    if image.mode.startswith(("I", "F")):
        image = to_8_bits(image)
    elif is_16_bit and np.asarray(image.convert("RGB")).max() < DARKEST * 256:
        raise ValueError(
            "it is either black, or colour of 12 bits or fewer stored in 16, of which Pillow keeps "
            "only the upper 8; save it with 8 bits"
        )
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    return image if turn is None else image.transpose(turn)


def to_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def read_exact(path: Path, size: int) -> Tensor:
    """[3, size, size]. An image of another size is refused."""
    with opened(path) as image:
        if image.size != (size, size):
            raise InputError(
                f"{path} is {image.width}×{image.height} pixels; expected {size}×{size}"
            )
        return to_tensor(upright_rgb(image))
