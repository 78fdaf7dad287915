"""Checks `Classifier`'s arguments, and makes them values that a checkpoint can hold."""

import json
import math
import os
from collections.abc import Container, Mapping, MutableMapping
from typing import Any

from lit_shift._errors import InputError

NOT_NEGATIVE = ("lr", "momentum", "weight_decay", "label_smoothing")


def primitives(values: dict[str, Any]) -> dict[str, Any]:
    """Turns paths and NumPy values into plain ones, which load with `weights_only=True`."""

    def plain(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if hasattr(value, "tolist"):
            return value.tolist()
        raise InputError(
            f"a checkpoint cannot hold the setting {value!r}; use numbers, strings, lists and dicts"
        )

    return json.loads(json.dumps(values, default=plain))


def keep_plain(settings: MutableMapping[str, Any], required: Container[str]) -> None:
    """A subclass's further arguments, such as a teacher network, are left out unless plain."""
    for key in list(settings):
        try:
            settings.update(primitives({key: settings[key]}))
        except InputError:
            if key in required:
                raise
            del settings[key]


def check_ranges(
    settings: Mapping[str, Any], num_classes: int | None, ema_decay: float, **alphas: float
) -> None:
    for key, value in ({key: settings[key] for key in NOT_NEGATIVE} | alphas).items():
        if not 0 <= value < math.inf:
            raise InputError(f"{key} must be a number that is not negative, got {value}")
    if not 0 <= ema_decay < 1:
        raise InputError(f"ema_decay must be at least 0 and below 1, got {ema_decay}")
    if num_classes is not None and num_classes < 2:
        raise InputError(f"num_classes must be at least 2, got {num_classes}")
