"""What Classifier writes into a checkpoint, and when checkpoints are written."""

import json
import os
from collections.abc import Container, MutableMapping
from typing import Any

from fsspec import AbstractFileSystem
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_shift._errors import InputError
from lit_shift.storage.checkpoint import FORMAT, KEY, split_state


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


def stamp(checkpoint: dict[str, Any], own: dict[str, Any]) -> None:
    """The weights get the timm model's own keys, so that timm loads the file as it is."""
    checkpoint["state_dict"], rest = split_state(checkpoint["state_dict"])
    checkpoint[KEY] = {"format": FORMAT, **own, "module_state": rest}


def _is_default(callback: Callback) -> bool:
    """Its file system is left out: a forked or spawned process has an object of its own."""
    own, default = (
        {key: value for key, value in vars(c).items() if not isinstance(value, AbstractFileSystem)}
        for c in (callback, ModelCheckpoint())
    )
    return own == default


def best_and_last(trainer: Trainer) -> list[Callback]:
    """Replacements for Lightning's default checkpointing. A user's own choice stands."""
    current = trainer.checkpoint_callbacks
    if [type(c) for c in current] != [ModelCheckpoint] or not _is_default(current[0]):
        return []
    # Two callbacks, because `save_last` writes only in the epochs that bring a new best.
    return [
        ModelCheckpoint(filename="best", monitor="val/top1", mode="max"),
        ModelCheckpoint(filename="last", save_on_train_epoch_end=True),
    ]
