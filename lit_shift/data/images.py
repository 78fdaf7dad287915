"""Image files as a viewer shows them: upright 8-bit RGB, with white behind what is clear."""

import importlib
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from lit_shift._errors import InputError
from lit_shift.data.deep_pixels import DARKEST, to_8_bits
from lit_shift.data.folders import HEIF_EXTENSIONS
from lit_shift.data.pixel_limit import raised_limit
from lit_shift.data.reading import chunks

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
def _opened(path: Path) -> Iterator[Image.Image]:
    needs_plugin = not _reads_heif() and str(path).lower().endswith(HEIF_EXTENSIONS)
    try:
        with raised_limit as limit, Image.open(path) as image:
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
        raise InputError(f"cannot read the image {path}: {cause}") from error


def _turn(image: Image.Image) -> Image.Transpose | None:
    """Reads the one tag. `exif_transpose` also writes the others back, and fails on odd ones."""
    try:
        return UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # the pixels do not depend on it
        return None


def _shown(image: Image.Image) -> Image.Image:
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


def _tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def read_exact(path: Path, size: int) -> Tensor:
    """[3, size, size]. An image of another size is refused."""
    with _opened(path) as image:
        if image.size != (size, size):
            raise InputError(
                f"{path} is {image.width}×{image.height} pixels; expected {size}×{size}"
            )
        return _tensor(_shown(image))


def read_square(path: Path, size: int) -> Tensor:
    """[3, size, size]: the centre of the image whose shorter side is scaled to `size`."""
    with _opened(path) as image:
        image.draft(None, (2 * size, 2 * size))  # a large JPEG decodes faster at a smaller scale
        return _tensor(ImageOps.fit(_shown(image), (size, size), Image.Resampling.BILINEAR))


class ImageFiles:
    """Samples that are read when asked for.

    The paths are one array: each worker would copy Python objects as it counts references.
    """

    def __init__(self, files: Sequence[tuple[Path, int]], size: int) -> None:
        self.paths = np.array([os.fsencode(path) for path, _ in files])
        self.labels, self.size = torch.tensor([label for _, label in files]), size

    def path(self, index: int) -> Path:
        return Path(os.fsdecode(self.paths[index]))

    def read(self, indices: Tensor) -> Tensor:
        return torch.stack([read_square(self.path(i), self.size) for i in indices.tolist()])

    def keep(self, mask: Tensor) -> "ImageFiles":
        self.paths, self.labels = self.paths[mask.numpy()], self.labels[mask]
        return self

    def _faults(self, indices: Tensor) -> list[str]:
        faults = []
        for index in indices.tolist():
            try:
                read_square(self.path(index), 8)
                faults.append("")
            except InputError as error:
                faults.append(str(error))
        return faults

    def without_corrupt(self, workers: int) -> "ImageFiles":
        """Reads every file, and names each one that it leaves out."""
        faults = [f for chunk in chunks(self._faults, len(self.labels), workers) for f in chunk]
        for fault in filter(None, faults):
            warnings.warn(f"skipped: {fault}", stacklevel=1)
        if all(faults):
            raise InputError(f"no image of a split can be read: {faults[0]}")
        return self.keep(torch.tensor([not fault for fault in faults]))
