"""Has an accelerator make its own batches, from bytes."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from lit_shift.training.trainers import is_on_host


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
