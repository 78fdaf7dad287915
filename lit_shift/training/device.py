"""Keeps an accelerator busy: its batches are made there, and the host seldom waits for it."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

LOSS = "train/batch_loss"


def is_on_host(trainer: Trainer) -> bool:
    return trainer.strategy.root_device.type == "cpu"


def has_logging_step(trainer: Trainer) -> bool:
    """At a batch's end: whether the loggers read the device now, so that a wait costs no more."""
    every = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return bool(every) and trainer.global_step % every == 0


def _ours(loaders: Any) -> set[Any]:
    loaders = loaders if isinstance(loaders, list | tuple) else [loaders]
    return {loader for loader in loaders if hasattr(loader, "deliver_to")}


class DeviceBatches(Callback):
    """Has the trainer's loaders, if they are ours, make their batches on its device.

    They stay on the host if a hook of the user's expects that, and return there after the run.
    """

    def __init__(self) -> None:
        self.loaders: set[Any] = set()

    def _direct(self, trainer: Any, loaders: Any) -> None:
        is_hooked = any(
            is_overridden(hook, owner)
            for hook in ("on_before_batch_transfer", "transfer_batch_to_device")
            for owner in (trainer.lightning_module, trainer.datamodule)
        )
        for loader in _ours(loaders):
            if not (is_hooked or is_on_host(trainer)):
                loader.deliver_to(trainer.strategy.root_device)
                self.loaders.add(loader)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The trainer may have made new loaders."""
        self._release(keep=_ours(trainer.train_dataloader) | _ours(trainer.val_dataloaders))
        self._direct(trainer, trainer.train_dataloader)

    on_train_start = on_train_epoch_start  # a run may resume inside an epoch

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._direct(trainer, trainer.val_dataloaders)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._direct(trainer, trainer.test_dataloaders)

    def teardown(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._release(keep=set())

    on_exception = teardown

    def _release(self, keep: set[Any]) -> None:
        for loader in self.loaders - keep:
            loader.deliver_to(None)
        self.loaders &= keep


class LossInBar(Callback):
    """Lightning would read a value that is logged with `prog_bar` after every step."""

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        is_due = is_on_host(trainer) or has_logging_step(trainer) or trainer.is_last_batch
        if is_due and LOSS in (metrics := trainer.callback_metrics):
            trainer.progress_bar_metrics[LOSS] = metrics[LOSS].item()
