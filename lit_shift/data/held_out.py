"""Which photos validate, where there is no validation folder."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lit_shift._errors import InputError
from lit_shift.data import folders
from lit_shift.data.image_files import ImageFiles


def _draw(parts: Sequence[str]) -> float:
    """A number from 0 to 1 that follows from the name alone, on any system."""
    name = folders.class_name(os.fsencode("/".join(parts)).decode("utf-8", "replace"))
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:6], "big") / 2**48


def held_out(images: ImageFiles, root: Path, fraction: float) -> np.ndarray:
    """A mask of the files whose path below `root` draws less than `fraction`.

    Two exceptions keep tiny data sets usable: each class keeps a photo for training, and at least
    one photo is held out.
    """
    if not 0 < fraction < 1:
        raise InputError(f"val_fraction must be above 0 and below 1, got {fraction}")
    depth = len(root.parts)
    draws = np.array([_draw(images.path(i).parts[depth:]) for i in range(len(images.paths))])
    labels = images.labels.numpy()
    highest = np.zeros(labels.max() + 1)
    np.maximum.at(highest, labels, draws)
    spare = draws < highest[labels]
    if not spare.any():
        raise InputError("there is no validation split, and no class has two samples to make one")
    return spare & ((draws < fraction) | (draws == draws[spare].min()))
