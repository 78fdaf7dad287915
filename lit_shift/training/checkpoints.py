"""What Classifier writes into a checkpoint, and when checkpoints are written."""

import json
import os
from collections.abc import Container, MutableMapping
from typing import Any

import torch
from fsspec import AbstractFileSystem
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_shift._errors import InputError
from lit_shift.storage import accuracy, provenance
from lit_shift.storage.checkpoint import FORMAT, KEY, read, split_state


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
    last = ModelCheckpoint(filename="last", save_on_train_epoch_end=True)
    data = trainer.datamodule  # type: ignore[attr-defined]
    if getattr(data, "validates_on_test", False):
        last.save_last, last.CHECKPOINT_NAME_LAST = True, "best"
        return [last]
    has_tags = hasattr(data, "follow") and data.multilabel
    score = (accuracy.OF_TAGS if has_tags else accuracy.OF_CLASSES)[0]
    # Two callbacks, because `save_last` writes only in the epochs that bring a new best.
    return [ModelCheckpoint(filename="best", monitor=f"val/{score}", mode="max"), last]


def _carried_over(trainer: Any, saver: ModelCheckpoint, state: dict[str, Any]) -> dict[str, float]:
    """Copies the best files into the saver's folder, and gives their new paths and their scores.

    A file may have moved with the resumed one, or have been replaced by a better one of its run.
    A score on other data, or on another split of them, does not compare.
    """
    scores, data = {}, trainer.datamodule
    now = (data.fingerprint(), data.held_out()) if hasattr(data, "follow") else None
    for path, score in state["best_k_models"].items():
        name = os.path.basename(path)
        for source in (os.path.join(os.path.dirname(trainer.ckpt_path), name), path):
            try:
                checkpoint = read(source)
            except InputError:
                continue
            own = checkpoint.get("callbacks", {}).get(saver.state_key, {"current_score": score})
            is_of_run = own["current_score"] == score or own["dirpath"] == state["dirpath"]
            then = provenance.of(checkpoint)
            if is_of_run and (not then.fingerprint or (then.fingerprint, then.held_out) == now):
                target = os.path.join(str(saver.dirpath), name)
                trainer.strategy.checkpoint_io.save_checkpoint(checkpoint, target)
                scores[target] = float(own["current_score"])
                break
    return scores


class BestOfWholeRun(Callback):
    """Lightning forgets the best checkpoints when a run resumes into another folder."""

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        for saver in trainer.checkpoint_callbacks if trainer.state.fn == "fit" else ():
            state = checkpoint.get("callbacks", {}).get(saver.state_key)
            if not isinstance(saver, ModelCheckpoint) or not saver.monitor or not state:
                continue
            if state["dirpath"] == saver.dirpath:
                continue
            found = _carried_over(trainer, saver, state) if trainer.is_global_zero else {}
            found = trainer.strategy.broadcast(found)
            ranked = sorted(found, key=found.__getitem__, reverse=saver.mode == "max")
            state["best_model_path"] = ranked[0] if ranked else ""
            if ranked:
                scores = {path: torch.tensor(score) for path, score in found.items()}
                state.update(dirpath=saver.dirpath, best_k_models=scores, last_model_path="")
                state.update(best_model_score=scores[ranked[0]], kth_value=scores[ranked[-1]])
                state.update(kth_best_model_path=ranked[-1])
