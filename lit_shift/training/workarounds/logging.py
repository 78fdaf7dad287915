"""Logging that does not hold up a small step."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torchmetrics import Metric

from lit_shift.training.trainers import has_logging_step, is_on_host, trainer_of

LOSS = "train/batch_loss"


@torch.compiler.disable
def log_for_epoch(
    module: LightningModule, name: str, metric: Metric, prog_bar: bool = False
) -> None:
    """After an update. Lightning keeps the metric itself, so it need not hear of each.

    Its `log` outlasts a small step, since it walks all the state of the result to move it to the
    value's device. If it did so only when that device is new, this would end.
    """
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
