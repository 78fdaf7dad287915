"""Image files as a viewer shows them: upright 8-bit sRGB, with white behind what is clear."""

import importlib
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageCms
from torch import Tensor

from lit_shift._errors import InputError
from lit_shift.preprocessing.deep_pixels import DARKEST, is_deep, to_8_bits
from lit_shift.preprocessing.pixel_limit import raised_limit
from lit_shift.preprocessing.strips import strips, turned_size

ImageSource = Path | Image.Image
HEIF_EXTENSIONS = (".heic", ".heif", ".hif")
COLOURS = ("srgb", "stored")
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


def orientation_of(image: Image.Image) -> int:
    """Reads the one tag. `exif_transpose` also writes the others back, and fails on odd ones."""
    try:
        tag: Any = image.getexif().get(ExifTags.Base.Orientation, 1)
        return int(tag) if tag in UPRIGHT else 1
    except Exception:  # the pixels do not depend on it
        return 1


@lru_cache(16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Viewers ignore a profile that is damaged, or is for another kind of pixels."""
    try:
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:
        return None


def _profile_of(image: Image.Image, colour: str) -> tuple[str, ImageCms.ImageCmsTransform | None]:
    """The kind of pixels that its profile describes, and their way to sRGB."""
    mode = "CMYK" if image.mode == "CMYK" else Image.getmodebase(image.mode).replace("P", "RGB")
    profile = image.info.get("icc_profile") if colour == "srgb" else None
    return mode, _to_srgb(profile, mode) if isinstance(profile, bytes) else None


def in_srgb(pixels: Tensor, source: Image.Image, colour: str) -> Tensor:
    """Applies a colour image's profile to pixels [height, width, 3] that came from it.

    That comes after scaling, since it takes several times as long as decoding the same pixels.
    """
    mode, to_srgb = _profile_of(source, colour)
    if not to_srgb or mode != "RGB":
        return pixels
    return to_tensor(to_srgb.apply(Image.fromarray(pixels.numpy())))


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def upright_rgb(
    image: Image.Image, colour: str, grey_range: Sequence[float] | None
) -> tuple[tuple[int, int], Iterator[Image.Image]]:
    """The size, and the strips from the top, for `in_srgb`. See `Preprocessing` for the rest."""
    is_16_bit = re.search(r";16[BLN]", str(getattr(image, "tile", ""))[:200])
    image.load()  # which turns a TIFF upright
    turn = UPRIGHT.get(orientation_of(image))
    narrow = to_8_bits(image, grey_range, colour == "stored") if is_deep(image) else None
    peaks = (np.asarray(strip.convert("RGB")).max() for strip in strips(image))
    if is_16_bit and not narrow and max(peaks) < DARKEST * 256:
        raise ValueError(
            "it is either black, or colour of 12 bits or fewer stored in 16, of which Pillow keeps "
            "only the upper 8; save it with 8 bits"
        )
    mode, to_srgb = _profile_of(image, colour)
    to_srgb = None if mode == "RGB" else to_srgb
    if image.mode == "RGB" and turn is None and not image.has_transparency_data:
        return image.size, iter([image])

    def shown(strip: Image.Image) -> Image.Image:
        if narrow:
            strip = narrow(strip)
        elif image.has_transparency_data:
            white = Image.new("RGBA", strip.size, "white")
            strip = Image.alpha_composite(white, _in_mode(strip, "RGBA"))
        return to_srgb.apply(_in_mode(strip, mode)) if to_srgb else _in_mode(strip, "RGB")

    return turned_size(image, turn), map(shown, strips(image, turn))


def to_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image))


def read_exact(path: Path, size: int, colour: str = "srgb") -> Tensor:
    """[3, size, size]. An image of another size is refused."""
    with opened(path) as image:
        if image.size != (size, size):
            raise InputError(
                f"{path} is {image.width}×{image.height} pixels; expected {size}×{size}"
            )
        pixels = torch.cat([*map(to_tensor, upright_rgb(image, colour, None)[1])])
        return in_srgb(pixels, image, colour).permute(2, 0, 1)
