"""Which of the runs in a folder `--ckpt_path last`, `best` or `hpc` means."""

import os
from typing import Any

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
    stored = (checkpoints.own_part(checkpoint).get("data_module") or {}).get("options", {})
    return "root" in stored and os.path.realpath(stored["root"]) == os.path.realpath(str(root))


def to_evaluate(paths: list[str], model: Namespace, root: str | None) -> str | None:
    """The newest of this model. One that was trained on `root` comes first."""
    newest = None
    for path in paths:
        if _is_of_model(checkpoint := checkpoints.read(path, "meta"), model):
            if root is None or _is_of_root(checkpoint, os.path.expanduser(root)):
                return path
            newest = newest or path
    return newest


def to_resume(paths: list[str], model: Namespace, data: Any) -> str | None:
    """The newest of this model and these data, wherever they now lie.

    Formats 1 and 2, and runs on a user's own data module, have no fingerprint. Their classes
    stand in for it, and their root if they have one.
    """
    is_ours = hasattr(data, "follow")
    fingerprint, outdated = data.fingerprint() if is_ours else None, None
    for path in paths:
        if not _is_of_model(checkpoint := checkpoints.read(path, "meta"), model):
            continue
        is_here = is_ours and _is_of_root(checkpoint, data.root)
        if then := fingerprint_of(checkpoint):
            if then == fingerprint:
                return path
            outdated = outdated or (path if is_here else None)
        elif is_here or not checkpoints.own_part(checkpoint).get("data_module"):
            classes = checkpoints.preprocessing_of(checkpoint).classes or ()
            if {*map(str, getattr(data, "classes", ()))} <= {*map(str, classes)}:
                return path
    if outdated:
        raise InputError(
            f"{data.root} has changed since {outdated} was trained on it. To go on from that run, "
            "give that path as --ckpt_path; to start afresh, leave --ckpt_path out"
        )
    return None
