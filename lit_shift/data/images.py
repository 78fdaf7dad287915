"""Image files as a viewer shows them: upright 8-bit RGB, with white behind what is clear."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from lit_shift._errors import InputError
from lit_shift.data.reading import chunks


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}") from error


def _shown(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    elif image.mode == "F":  # floats, from 0 to 1
        image = image.point(lambda value: value * 255)
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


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
