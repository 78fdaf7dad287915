"""What lit_shift adds to a Lightning checkpoint, and when checkpoints are written."""

import json
import os
import pickle
from typing import Any

import timm
import timm.data
import torch
from fsspec import AbstractFileSystem
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

from lit_shift._errors import InputError
from lit_shift.training.checkpoint_io import check_crc

KEY = "lit_shift"
FORMAT = 1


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


def describe_data(datamodule: object) -> dict[str, Any]:
    """The class names and normalisation that the weights belong to; None where not known."""
    if describe := getattr(datamodule, "description", None):
        return primitives(describe())
    return primitives(
        {name: getattr(datamodule, name, None) for name in ("classes", "mean", "std")}
    )


def stamp(checkpoint: dict[str, Any], data: dict[str, Any]) -> None:
    """The weights get the timm model's own keys, so that timm loads the file as it is."""
    checkpoint[KEY] = {"format": FORMAT, "data": data}
    consume_prefix_in_state_dict_if_present(checkpoint["state_dict"], "model.")


def with_module_keys(checkpoint: dict[str, Any]) -> None:
    weights = checkpoint["state_dict"]
    checkpoint["state_dict"] = {f"model.{key}": value for key, value in weights.items()}


def check_format(version: int) -> None:
    if version > FORMAT:
        raise InputError(f"the checkpoint has format {version}; upgrade lit_shift to read it")


def stamped_data(checkpoint: dict[str, Any]) -> dict[str, Any]:
    if KEY not in checkpoint:
        raise InputError("the checkpoint was not written by lit_shift's Classifier")
    check_format(checkpoint[KEY]["format"])
    return checkpoint[KEY]["data"]


def read(path: str) -> dict[str, Any]:
    try:
        with get_filesystem(path).open(path) as file:
            check_crc(file, path)
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, LookupError, pickle.UnpicklingError) as error:
        cause = error.strerror if isinstance(error, OSError) else None
        cause = cause or "it is damaged, or holds more than tensors and plain values"
        raise InputError(f"cannot read the checkpoint {path}: {cause}") from error
    stamped_data(checkpoint if isinstance(checkpoint, dict) else {})
    return checkpoint


def settings_of(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The Classifier's arguments, less those that fetch weights which the checkpoint replaces."""
    settings = {k: v for k, v in checkpoint["hyper_parameters"].items() if not k.startswith("_")}
    kwargs = settings["model_kwargs"] or {}
    kept = {k: v for k, v in kwargs.items() if k not in ("pretrained", "checkpoint_path")}
    return {**settings, "model_kwargs": kept or None}


def model_of(checkpoint: dict[str, Any]) -> Any:
    """The timm model, in eval mode, with a dense classifier."""
    settings = settings_of(checkpoint)
    options = {"num_classes": settings["num_classes"], **(settings["model_kwargs"] or {})}
    model = timm.create_model(settings["name"], **options)
    model.load_state_dict(checkpoint["state_dict"])
    return model.eval()


def input_of(checkpoint: dict[str, Any], model: Any) -> dict[str, Any]:
    """Its record of the data. Where a user's own loader left gaps, the model's defaults fill in."""
    data = stamped_data(checkpoint)
    data = {**data, "classes": data["classes"] or list(map(str, range(model.num_classes)))}
    if "extractor" in data:
        return data
    config = timm.data.resolve_model_data_config(model)
    size = data.get("crop_size") or min(config["input_size"][1:])
    defaults = {"mean": config["mean"], "std": config["std"], "crop_size": size}
    defaults["image_size"] = int(size / min(config["crop_pct"], 1))
    return defaults | {key: value for key, value in data.items() if value}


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
