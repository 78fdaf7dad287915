"""Splits what a caller gives to `Predictor` into single images, or rows of features."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lit_shift._errors import InputError
from lit_shift.preprocessing.images import ImageSource

CHANNELS = (1, 3, 4)


def is_feature_file(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and Path(value).suffix.lower() == ".npy"


def _array(value: Any) -> np.ndarray:
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    if not is_feature_file(value):
        return np.asarray(value)
    try:
        return np.lib.format.open_memmap(Path(value).expanduser(), "r")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the array {value}: {error}") from error


def _image(pixels: np.ndarray, channels_first: bool) -> Image.Image:
    """`channels_first` settles a shape that could be either."""
    if pixels.ndim == 3:
        first, last = (pixels.shape[axis] in CHANNELS for axis in (0, 2))
        pixels = pixels.transpose(1, 2, 0) if first and (channels_first or not last) else pixels
        pixels = pixels[..., 0] if pixels.shape[2] == 1 else pixels
    is_image = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in CHANNELS)
    if pixels.dtype != np.uint8 or not is_image or not pixels.size:
        raise InputError(
            "an image must be uint8, as [height, width] or with 1, 3 or 4 channels first or last; "
            f"got {pixels.dtype} of shape {list(pixels.shape)}"
        )
    return Image.fromarray(pixels)


def _rows(array: np.ndarray, width: int, source: str) -> Iterator[Tensor]:
    if array.ndim not in (1, 2) or array.shape[-1] != width or array.dtype.kind not in "fiub":
        raise InputError(
            f"the model takes rows of {width} features; {source} holds {array.dtype} of shape "
            f"{list(array.shape)}"
        )
    for number, stored in enumerate(array.reshape(-1, width)):
        row = np.array(stored, np.float32)
        if not np.isfinite(row).all():
            raise InputError(f"row {number} of {source} has a value that is not a finite float32")
        yield torch.from_numpy(row)


def samples(inputs: Any, width: int | None) -> Iterator[ImageSource | Tensor]:
    """Each image, not yet decoded. A prepared one, or a row of features, is a float32 tensor.

    Args:
        inputs: One sample, an array of them, a .npy file, or an iterable of any of these.
        width: The number of features, if the model takes those.
    """
    is_numbers = isinstance(inputs, list | tuple) and inputs and isinstance(inputs[0], int | float)
    if isinstance(inputs, np.ndarray | Tensor) or is_feature_file(inputs) or is_numbers:
        array = _array(inputs)
        if width and (array.ndim < 3 or array.dtype != np.uint8):
            yield from _rows(array, width, str(inputs) if is_feature_file(inputs) else "the input")
        elif array.dtype.kind == "f" and array.ndim in (3, 4):
            for values in array if array.ndim == 4 else [array]:
                yield torch.from_numpy(np.array(values, np.float32))
        else:
            for pixels in array if array.ndim == 4 else [array]:
                yield _image(pixels, channels_first=isinstance(inputs, Tensor))
    elif isinstance(inputs, Image.Image):
        yield inputs
    elif isinstance(inputs, str | os.PathLike):
        yield Path(inputs)
    elif (
        isinstance(inputs, Iterable)
        and not isinstance(inputs, bytes)
        and not hasattr(inputs, "read")
    ):
        for each in inputs:
            yield from samples(each, width)
    else:
        raise InputError(
            f"expected a path, a PIL image, an array or a list of them; got {type(inputs).__name__}"
        )
