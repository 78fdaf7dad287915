"""What the data sets of 32×32 images share."""

from collections.abc import Sequence

from lit_shift.preprocessing.record import Preprocessing

SIDE = 32


def small_preprocessing(
    followed: Preprocessing, mean: Sequence[float], std: Sequence[float]
) -> Preprocessing:
    """A model brings its normalisation, and the way in which other photos get this size."""
    return Preprocessing(
        mean=list(followed.mean or mean),
        std=list(followed.std or std),
        image_size=SIDE,
        crop_size=SIDE,
        interpolation=followed.interpolation or "bilinear",
        crop_mode=followed.crop_mode or "center",
        colour=followed.colour or "srgb",
    )
