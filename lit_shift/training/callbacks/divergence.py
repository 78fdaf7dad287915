"""Stops a run that reaches NaN, before it saves over a good checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from lit_shift.storage.integrity import weights_are_finite
from lit_shift.training.trainers import has_logging_step, has_scaler, is_on_host

CHECK_EVERY = 25  # batches, on a CPU
# A gradient scaler skips a step whose loss overflowed. This many in a row are no accident.
MAX_SKIPPED = 20
NEVER = 2**62


class DivergenceError(FloatingPointError):
    def __init__(self, subject: str, step: int) -> None:
        super().__init__(subject, step)

    def __str__(self) -> str:
        subject, step = self.args
        return (
            f"training diverged: {subject} NaN or infinite at step {step}. Lower lr, set "
            "warmup_steps or gradient_clip_val, or look for such values in the data"
        )


class DivergenceCheck(Callback):
    """Raises `DivergenceError` in every process at once.

    Each step's loss is judged on its device, and the host reads the verdict only now and then.
    The weights are read after each epoch and before each save.
    """

    def __init__(self) -> None:
        self.step = 0
        self.first_bad_step = torch.tensor(NEVER)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.first_bad_step = torch.tensor(NEVER, device=pl_module.device)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self.step = trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor):
            first = self.first_bad_step
            if_finite = NEVER if has_scaler(trainer) else first
            self.first_bad_step = torch.where(
                loss.isfinite().all(), if_finite, first.clamp(max=self.step)
            )
        # Not at the epoch's end, where the progress bar has rank 0 alone begin to gather metrics.
        if trainer.is_last_batch:
            self._check_all(trainer, pl_module)
        elif (
            (batch_idx + 1) % CHECK_EVERY == 0 if is_on_host(trainer) else has_logging_step(trainer)
        ):
            self._check_loss(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Weights can be finite, and yet so large that no output is."""
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        self._check_loss(trainer)
        loss = trainer.callback_metrics.get("val/loss")
        # In float16 a healthy model can overflow, while batch-norm's statistics are young.
        if loss is not None and trainer.precision not in ("16-mixed", "16-true"):
            self._agree(trainer, bool(loss.isfinite()), "the validation loss is")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check_all(trainer, pl_module)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit" and trainer.state.stage is not None:
            self._check_all(trainer, pl_module)

    def _check_loss(self, trainer: Trainer) -> None:
        own = self.first_bad_step.to(trainer.strategy.root_device, copy=True)
        first = int(trainer.strategy.reduce(own, reduce_op="min"))
        if first + (MAX_SKIPPED - 1 if has_scaler(trainer) else 0) <= self.step:
            raise DivergenceError("the loss is", first)

    def _check_all(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._check_loss(trainer)
        statistics = {name: b for name, b in pl_module.named_buffers() if ".running_" in name}
        finite = weights_are_finite({**dict(pl_module.named_parameters()), **statistics})
        self._agree(trainer, finite, "the weights are")

    def _agree(self, trainer: Trainer, finite: bool, subject: str) -> None:
        if not trainer.strategy.reduce_boolean_decision(finite, all=True):
            raise DivergenceError(subject, self.step)
