"""Resumes Lightning's loop at the batch at which a checkpoint was saved.

Its counters depend on the hook that saved, and on how the run stopped. This ends with these three:
https://github.com/Lightning-AI/pytorch-lightning/issues/18060, saves at a batch's end;
https://github.com/Lightning-AI/pytorch-lightning/issues/19617, `max_steps` at an epoch's end;
https://github.com/Lightning-AI/pytorch-lightning/issues/19764, a loader's place in the epoch.
"""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from lit_shift.training.workarounds import private


def resumes_training(trainer: Trainer, checkpoint: dict[str, Any]) -> bool:
    """Not from a checkpoint that was saved before an epoch, as by the tuner."""
    if trainer.state.fn != "fit" or "loops" not in checkpoint:
        return False
    epochs = checkpoint["loops"]["fit_loop"]["epoch_progress"]["current"]
    return 0 < epochs["started"] == epochs["ready"]


def _counts(done: int, begun: int = 0) -> dict[str, int]:
    return {"ready": done + begun, "started": done + begun, "processed": done, "completed": done}


def _is_interrupted(progress: dict[str, Any]) -> bool:
    return progress["current"]["ready"] != progress["current"]["completed"]


def _settle(loop: dict[str, Any]) -> int:
    """Puts a saved loop at the start of an epoch or between two of its batches, which it counts.

    Lightning counts an epoch that `max_time` or `max_steps` cut short as done, and loses count when
    it resumes from an epoch's last batch.
    """
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    validation = loop["epoch_loop.val_loop.batch_progress"]
    epoch, done = epochs["current"]["started"] - 1, batches["current"]["processed"]
    is_last = batches["is_last_batch"] and done == batches["current"]["ready"]
    may_owe_validation = _is_interrupted(batches) or _is_interrupted(validation)
    # A loader that keeps no state would serve one more batch, if no validation turns out to be due.
    if is_last and not (may_owe_validation and "combined_loader" in loop["state_dict"]):
        epochs.update(total=_counts(epoch + 1), current=_counts(epoch + 1))
        done, is_last, may_owe_validation = 0, False, False
    else:
        epochs.update(total=_counts(epoch, begun=1), current=_counts(epoch, begun=1))
    total = _counts(batches["total"]["processed"])
    batches.update(total=total, current=_counts(done), is_last_batch=is_last)
    validation.update(total=_counts(0, begun=may_owe_validation), current=_counts(0))
    return done


class LoopPosition(Callback):
    """The loader's part is `seek(epoch, batches)`, which lit_shift's own have."""

    def __init__(self) -> None:
        self.batches: int | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.batches = None

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if resumes_training(trainer, checkpoint):
            self.batches = _settle(checkpoint["loops"]["fit_loop"])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loader: Any = trainer.train_dataloader
        if hasattr(loader, "seek") and self.batches is not None:
            # Under `limit_train_batches`, the epoch's last batch is not the loader's.
            loader.seek(
                trainer.current_epoch, len(loader) if trainer.is_last_batch else self.batches
            )
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if self.batches and isinstance(callback, GradientAccumulationScheduler):
                callback.on_train_epoch_start(trainer)  # Lightning does not start the epoch again

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        """The loggers' step is one off after a restart, depending on the hook that saved."""
        if self.batches is not None and pl_module.automatic_optimization:
            private.set_loggers_step(trainer, trainer.global_step)
        self.batches = None
