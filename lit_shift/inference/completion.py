"""Completes the record of a run that had its own loader, from what the user says of that loader."""

import math
from dataclasses import replace
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from lit_shift._errors import InputError
from lit_shift.models.linear import SoftmaxLayer
from lit_shift.models.timm_compat import input_config
from lit_shift.preprocessing.record import Preprocessing


def channels_of(record: Preprocessing, model: nn.Module) -> int:
    return (record.shape() or input_config(model)["input_size"])[0]


def can_take_photos(record: Preprocessing) -> bool:
    """`Resize` and `Crop` make squares, in grey or RGB."""
    shape = record.input_shape or [3, 1, 1]
    return len(shape) == 3 and shape[0] in (1, 3) and shape[1] == shape[2]


def _per_channel(key: str, given: Any, channels: int) -> list[float]:
    values = torch.as_tensor(given, dtype=torch.float64, device="cpu").flatten().tolist()
    is_sound = (0 < v < math.inf if key == "std" else 0 <= v <= 1 for v in values)
    if len(values) not in (1, channels) or not all(is_sound):
        raise InputError(
            f"{key} must be one number, or one for each of {channels} channels, on a scale on "
            f"which pixels run from 0 to 1; got {values}"
        )
    return values * (channels // len(values))


def _checked(given: dict[str, Any], record: Preprocessing, model: Any) -> dict[str, Any]:
    """In the form in which a record holds them."""
    own: dict[str, Any] = {}
    for key, value in given.items():
        if key == "classes":
            own[key] = [str(name) for name in value]
            fits = 1 < len({*own[key]}) == len(value) <= model.num_classes
            if isinstance(value, str) or not fits:
                raise InputError(
                    f"classes must be different names, for up to {model.num_classes} outputs"
                )
        elif record.takes_features:
            raise InputError(f"the model takes features, so {key} does not apply")
        elif key in ("mean", "std"):
            own[key] = _per_channel(key, value, channels_of(record, model))
        elif key.endswith("_size"):
            if not isinstance(value, Integral) or int(value) < 1:
                raise InputError(f"{key} must be a positive number of pixels, got {value!r}")
            own[key] = int(value)
        else:
            own[key] = value
    return own


def completed(record: Preprocessing, model: nn.Module, **given: Any) -> Preprocessing:
    """`given` are `Predictor`'s arguments. None of them may contradict the record."""
    shape = record.shape()
    if len(shape) == 1 if shape else isinstance(model, SoftmaxLayer):
        record = replace(record, takes_features=True)
    given = _checked({k: v for k, v in given.items() if v is not None}, record, model)
    if record.gaps():  # a data module's single `mean` stands for all channels
        stated = {key: getattr(record, key) for key in ("mean", "std")}
        channels = channels_of(record, model)
        spread: Any = {key: v * channels for key, v in stated.items() if v and not v[1:]}
        record = replace(record, **spread, interpolation=None, crop_mode=None)
    for key, value in given.items():
        if (known := getattr(record, key)) and known != value:
            raise InputError(f"the model was trained with {key} {known}, not {value}; leave it out")
    if "image_size" in given and record.gaps():
        if not can_take_photos(record):
            raise InputError(
                f"the model takes input of shape {shape}, and photos are prepared as squares in "
                "grey or RGB; prepare them as its loader did"
            )
        crop_size = given.get("crop_size") or (shape or [given["image_size"]])[-1]
        if crop_size > given["image_size"]:
            raise InputError(f"image_size is {given['image_size']}, below the crop of {crop_size}")
        usual = {"interpolation": "bilinear", "crop_mode": "center", "input_shape": None}
        given = {**usual, "crop_size": crop_size, **given}
    return replace(record, **given)


def unknown_preparation(record: Preprocessing) -> InputError:
    """For a record with gaps, which a photo has met."""
    cause = "the model was trained through a loader whose preprocessing is not recorded"
    if not can_take_photos(record):
        return InputError(f"{cause}; give Predictor float tensors of shape {record.shape()}")
    missing = [key for key in ("mean", "std", "image_size") if key in record.gaps()]
    flags = ", ".join(f"--{key.replace('_', '-')}" for key in missing)
    return InputError(
        f"{cause}. Give that loader's {', '.join(missing)}, to Predictor or as {flags}; also its "
        "interpolation if that was not bilinear, and crop_mode squash if it scaled both sides"
    )


def check_prepared(batch: Tensor, record: Preprocessing, channels: int) -> None:
    """Refuses floats that seem to be plain pixels, where the model takes normalised ones."""
    shape = list(batch.shape[1:])
    wanted = [channels, *shape[1:]] if record.gaps() else record.shape()
    if shape != wanted:
        raise InputError(
            f"an image must be uint8, or floats of shape {wanted} that are prepared for the model; "
            f"got floats of shape {shape}"
        )
    if record.mean and record.std and (any(record.mean) or set(record.std) != {1}):
        white = (1 - min(record.mean)) / min(record.std)
        low, high = (end.item() for end in batch.aminmax())
        if low >= 0 and ((high <= 1 and any(record.mean)) or high > 2 * white):
            raise InputError(
                f"floats from {low:.3g} to {high:.3g} could be plain pixels, or normalised ones. "
                f"Give pixels as uint8; floats must be normalised by {record.mean} and {record.std}"
            )
