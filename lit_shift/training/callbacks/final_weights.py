"""Keeps checkpoints true when a callback changes the weights between steps, or after the last."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor

from lit_shift.storage import accuracy
from lit_shift.storage.checkpoint import KEY, Checkpoint, uncompiled

Mark = tuple[int, dict[str, float]]


def _mark(trainer: Trainer, state: Mapping[str, Any]) -> Mark:
    """The step and each tensor's norm, which tell weights apart. A head's shards are left out."""
    norms = {
        uncompiled(key): torch.linalg.vector_norm(value).item()
        for key, value in state.items()
        if type(value) is Tensor and value.is_floating_point()
    }
    return trainer.global_step, norms


class FinalWeights(Callback):
    """Writes `last.ckpt` again if `fit` ends with other weights, as after their averaging.

    It also gives a checkpoint the accuracy of a validation that saw exactly its weights.

    Attributes:
        is_outdated: Whether the weights at the end of training are not those last validated.
    """

    def __init__(self) -> None:
        self.saved: Mark | None = None
        self.validated: Mark | None = None
        self.accuracy: dict[str, float] = {}
        self.samples, self.is_outdated = 0, False

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.saved = self.validated = None

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.samples, self.validated, self.accuracy = 0, None, {}

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """By now any callback has put its average into the model."""
        self.validated = self.validated or _mark(trainer, pl_module.model.state_dict())
        self.samples += extract_batch_size(batch)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        metrics = trainer.callback_metrics
        if not trainer.sanity_checking and (scores := accuracy.scores(metrics, "val/")):
            own = torch.tensor(self.samples, device=trainer.strategy.root_device)
            self.accuracy = scores
            self.accuracy["samples"] = int(trainer.strategy.reduce(own, reduce_op="sum"))
            for key in ("trained_on", "unchecked"):
                if f"val/{key}" in metrics:
                    self.accuracy[key] = int(metrics[f"val/{key}"])

    def note(self, trainer: Trainer, checkpoint: Checkpoint) -> None:
        """Called once the weights in it are final, which they are not yet in a callback's hook."""
        self.saved = _mark(trainer, checkpoint["state_dict"])
        if self.accuracy and self.saved == self.validated:
            checkpoint[KEY]["accuracy"] = self.accuracy

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        final = _mark(trainer, pl_module.model.state_dict())
        self.is_outdated = final != self.validated
        has_changed = self.saved is not None and self.saved[0] == final[0] and self.saved != final
        if not trainer.strategy.reduce_boolean_decision(has_changed, all=False):
            return
        for saver in trainer.checkpoint_callbacks:
            if isinstance(saver, ModelCheckpoint):
                newest = saver.best_model_path if saver.filename == "last" else ""
                for path in filter(None, (newest, saver.last_model_path)):
                    trainer.save_checkpoint(path, saver.save_weights_only)
