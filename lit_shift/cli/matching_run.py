"""Which of the runs in a folder `--ckpt_path last`, `best` or `hpc` means."""

import os
from pathlib import Path
from typing import Any

import fsspec
import yaml
from jsonargparse import Namespace

from lit_shift._errors import InputError
from lit_shift.storage import checkpoint as checkpoints
from lit_shift.storage.provenance import fingerprint_of

UNNAMED = ""  # the model's name, where the options give none
MODEL_KEYS = ("name", "num_classes", "model_kwargs", "head", "initial_checkpoint", "optimizer")


def _is_of_model(checkpoint: checkpoints.Checkpoint, model: Namespace) -> bool:
    """Options that name no model take any. A run fills in what follows from the data."""
    if model.name == UNNAMED and not model.initial_checkpoint:
        return True
    stored = {"optimizer": "sgd", **checkpoint.get("hyper_parameters", {})}
    given, then = ({key: own.get(key) for key in MODEL_KEYS} for own in (model, stored))
    given["model_kwargs"], then["model_kwargs"] = (
        {key: value for key, value in (own["model_kwargs"] or {}).items() if key != "in_features"}
        for own in (given, then)
    )
    given["num_classes"] = given["num_classes"] or then["num_classes"]
    if model.initial_checkpoint:  # whose model replaces the named one
        given.update(name=then["name"], initial_checkpoint=os.fspath(model.initial_checkpoint))
    return given == then


def _is_of_root(checkpoint: checkpoints.Checkpoint, root: object) -> bool:
    """The glyphs have none, which counts as the current folder."""
    stored = (checkpoints.own_part(checkpoint).get("data_module") or {}).get("options", {})
    return bool(stored) and os.path.realpath(stored.get("root", "")) == os.path.realpath(str(root))


def to_evaluate(paths: list[str], model: Namespace, root: str | None) -> str | None:
    """The newest of this model. One that was trained on `root` comes first."""
    newest = None
    for path in paths:
        if _is_of_model(checkpoint := checkpoints.read(path, "meta"), model):
            if root is None or _is_of_root(checkpoint, os.path.expanduser(root)):
                return path
            newest = newest or path
    return newest


def _has_options(path: str, options: dict[str, Any]) -> bool:
    """Whether the data options are those in the `config.yaml` of this checkpoint's run."""
    files, place = fsspec.url_to_fs(path)
    configs = (f"{folder.as_posix()}/config.yaml" for folder in Path(place).parents[:2])
    config = next(filter(files.exists, configs), None)
    return config is None or yaml.safe_load(files.cat_file(config)).get("data") == options


def to_resume(paths: list[str], model: Namespace, data: Any, options: dict[str, Any]) -> str | None:
    """The newest of this model and these data, wherever they now lie.

    Where there is no fingerprint, format 2 goes by its root, format 1 by its classes, and a user's
    own data module by its `options`.
    """
    fingerprint, outdated = data.fingerprint() if hasattr(data, "follow") else None, None
    for path in paths:
        if not _is_of_model(checkpoint := checkpoints.read(path, "meta"), model):
            continue
        if not fingerprint:
            is_same = not fingerprint_of(checkpoint) and _has_options(path, options)
        elif then := fingerprint_of(checkpoint):
            is_same = then == fingerprint
            outdated = outdated or (path if _is_of_root(checkpoint, data.root) else None)
        elif checkpoints.own_part(checkpoint)["format"] == 1:
            is_same = {*data.classes} <= {*(checkpoints.preprocessing_of(checkpoint).classes or ())}
        else:
            is_same = _is_of_root(checkpoint, data.root)
        if is_same:
            return path
    if outdated:
        raise InputError(
            f"{data.root} has changed since {outdated} was trained on it. To go on from that run, "
            "give that path as --ckpt_path; to start afresh, leave --ckpt_path out"
        )
    return None
