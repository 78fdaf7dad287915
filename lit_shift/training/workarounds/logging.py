"""Logging that does not hold up a small step.

Lightning's `log` is a third of the host's work in a replayed step, since it walks all of a result's
state to move it to the value's device. If it did so only when that device is new, both functions
could simply call it.
"""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor
from torchmetrics import Metric

from lit_shift.training.trainers import has_logging_step, is_on_host, trainer_of

RATE, LOSS = "lr", "train/batch_loss"
# The modules whose callbacks read these on logging steps, or never.
BLIND = (
    "lit_shift.",
    "lightning.pytorch.cli",
    "lightning.pytorch.callbacks.progress.",
    "lightning.pytorch.callbacks.model_summary",
    "lightning.pytorch.callbacks.rich_model_summary",
)


def _may_read(callback: Callback) -> bool:
    """Whether it may look at a step's values between logging steps, or have them logged."""
    if type(callback) is ModelCheckpoint:
        return callback.monitor in (RATE, LOSS) or "{" in (callback.filename or "")
    return not type(callback).__module__.startswith(BLIND)


def _is_read(trainer: Any) -> bool:
    step, every = trainer.global_step + 1, trainer.log_every_n_steps
    is_last = trainer.is_last_batch or trainer.should_stop or step == trainer.max_steps
    return is_last or (every and step % every == 0) or any(map(_may_read, trainer.callbacks))


def log_for_step(module: LightningModule, loss: Tensor, is_replayed: bool) -> None:
    if not is_replayed or _is_read(module.trainer):
        lr = module.trainer.optimizers[0].param_groups[0]["lr"]
        module.log(RATE, torch.as_tensor(lr, dtype=torch.float32))  # a number goes to the device
        module.log(LOSS, loss)


@torch.compiler.disable
def log_for_epoch(
    module: LightningModule, name: str, metric: Metric, prog_bar: bool = False
) -> None:
    """After an update. Lightning keeps the metric itself, so it need not hear of each."""
    trainer = trainer_of(module)
    if metric.update_count == 1 or not trainer or (trainer.training and trainer.is_last_batch):
        module.log(name, metric, on_step=False, on_epoch=True, prog_bar=prog_bar)


class LossInBar(Callback):
    """Lightning would read a value that is logged with `prog_bar` after every step.

    Ends with https://github.com/Lightning-AI/pytorch-lightning/issues/21232, if the value is then
    read only when the bar is drawn.
    """

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        is_due = is_on_host(trainer) or has_logging_step(trainer) or trainer.is_last_batch
        if is_due and LOSS in (metrics := trainer.callback_metrics):
            trainer.progress_bar_metrics[LOSS] = metrics[LOSS].item()
