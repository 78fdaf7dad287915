"""The options that a checkpoint gives to `fit`, `validate` and `test`, beneath the user's."""

import inspect
import json
import os
from typing import Any

from jsonargparse import Namespace

from lit_shift import data
from lit_shift.storage import checkpoint as checkpoints
from lit_shift.training import Classifier

# Only these are made on a checkpoint's word.
MODULES = {getattr(data, name).kind: getattr(data, name) for name in data.__all__}
ABOUT_ROOT = ("splits", "val_labels")


def model_defaults(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A subclass's further arguments are left out."""
    known, stored = inspect.signature(Classifier).parameters, checkpoint["hyper_parameters"]
    return {f"model.{key}": value for key, value in stored.items() if key in known}


def _origin(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Where the data module is not stored, the record tells its kind."""
    stored = checkpoints.own_part(checkpoint).get("data_module")
    if stored and stored["kind"] in MODULES:
        return stored
    record = checkpoints.preprocessing_of(checkpoint)
    kind = "features" if record.takes_features else "images" if record.crop_size else "cifar100"
    for small in ("cifar100", "glyphs"):
        if record.crop_size == record.image_size == 32 and record.mean == [*MODULES[small].mean]:
            kind = small
    return {"kind": kind, "options": {}}


def data_options(checkpoint: dict[str, Any], given: Namespace | None = None) -> list[str]:
    """The data module and its root, or with `given`, all the stored options that still apply.

    Args:
        checkpoint: As it is read.
        given: The data module's configuration, after the user's options.
    """
    origin = _origin(checkpoint)
    module = MODULES[origin["kind"]]
    options = {k: v for k, v in origin["options"].items() if k in module.stored_options}
    if given is None or given.class_path.rpartition(".")[2] != module.__name__:
        options = {key: value for key, value in options.items() if key == "root"}
    elif "root" in options and os.path.abspath(given.init_args.root) != options["root"]:
        options = {key: value for key, value in options.items() if key not in ABOUT_ROOT}
    named = {"class_path": f"lit_shift.data.{module.__name__}", "init_args": options}
    return [f"--data={json.dumps(named)}"]


def without_data(options: list[str]) -> list[str]:
    """For a first reading, before the checkpoint has said which options the data module has."""
    kept, takes_value = [], False
    for option in options:
        is_data = option.partition("=")[0].partition(".")[0] in ("--data", "--print_config")
        if not (is_data or (takes_value and not option.startswith("--"))):
            kept.append(option)
        takes_value = is_data and "=" not in option
    return [*kept, "--data=lit_shift.data.GlyphDataModule"]
