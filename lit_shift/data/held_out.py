"""Which photos validate, where there is no validation folder."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lit_shift._errors import InputError
from lit_shift.data import folders
from lit_shift.data.image_files import ImageFiles
from lit_shift.data.samples import check_fraction, split_mask
from lit_shift.storage.provenance import HeldOut


def _draw(parts: Sequence[str]) -> float:
    """A number from 0 to 1 that follows from the name alone, on any system."""
    name = folders.class_name(os.fsencode("/".join(parts)).decode("utf-8", "replace"))
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:6], "big") / 2**48


def held_out(images: ImageFiles, root: Path, rule: HeldOut) -> np.ndarray:
    """A mask of the photos below `root` whose hash, from 0 to 1, is less than the fraction.

    Two exceptions keep tiny data sets usable: each class keeps a photo for training, and at least
    one photo is held out.
    """
    check_fraction(rule.fraction)
    if rule.by == "place":
        return split_mask(images.labels, rule.fraction, "val").numpy()
    labels, draws = images.labels.numpy(), images.ids.view(np.uint64) / 2**64
    if rule.by == "name":
        depth = len(root.parts)
        draws = np.array([_draw(images.path(i).parts[depth:]) for i in range(len(labels))])
    highest = np.zeros(labels.max() + 1)
    np.maximum.at(highest, labels, draws)
    spare = ~np.isin(draws, highest)
    if not spare.any():
        raise InputError(
            "there is no validation split, and no class has two different photos to make one"
        )
    return spare & ((draws < rule.fraction) | (draws == draws[spare].min()))
