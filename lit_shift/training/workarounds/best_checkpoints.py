"""Lightning forgets the best checkpoints when a run resumes into another folder.

It does so on purpose, lest it delete another run's files
(https://github.com/Lightning-AI/pytorch-lightning/issues/11379). A `ModelCheckpoint` that copied
them would end this.
"""

import os
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_shift._errors import InputError
from lit_shift.storage import provenance
from lit_shift.storage.checkpoint import read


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
    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        for saver in trainer.checkpoint_callbacks if trainer.state.fn == "fit" else ():
            state = checkpoint.get("callbacks", {}).get(saver.state_key)
            if not isinstance(saver, ModelCheckpoint) or not state:
                continue
            if state["dirpath"] == saver.dirpath:
                continue
            stored = dict(state)
            # What Lightning would be left with, after a warning that the best are forgotten.
            state.update(saver.state_dict(), best_model_path=stored["best_model_path"])
            if not saver.monitor:
                continue
            found = _carried_over(trainer, saver, stored) if trainer.is_global_zero else {}
            found = trainer.strategy.broadcast(found)
            ranked = sorted(found, key=found.__getitem__, reverse=saver.mode == "max")
            state["best_model_path"] = ranked[0] if ranked else ""
            if ranked:
                scores = {path: torch.tensor(score) for path, score in found.items()}
                state.update(best_k_models=scores)
                state.update(best_model_score=scores[ranked[0]], kth_value=scores[ranked[-1]])
                state.update(kth_best_model_path=ranked[-1])
