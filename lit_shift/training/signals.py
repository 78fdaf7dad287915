"""Holds SIGTERM and SLURM's requeue signal back until every process is between two batches.

Lightning acts on them at once. It then saves in the middle of an update, and its broadcast crashes
or hangs whichever collective the signal has interrupted.
"""

import signal
import threading
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

SIGTERM_STATUS = 128 + signal.SIGTERM


class DeferredSignals(Callback):
    """A signal to any process counts for all. SIGTERM saves `last.ckpt`, and ends in failure."""

    def __init__(self) -> None:
        self.handlers: dict[int, Any] = {}
        self.received: set[int] = set()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.handlers, self.received = {}, set()
        if threading.current_thread() is not threading.main_thread():
            return
        cluster = getattr(trainer.strategy, "cluster_environment", None)
        requeue = getattr(cluster, "requeue_signal", getattr(signal, "SIGUSR1", None))
        for number in (requeue, signal.SIGTERM):
            if number and callable(signal.getsignal(number)):
                self.handlers[number] = signal.signal(number, lambda n, _: self.received.add(n))

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._deliver(trainer)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.world_size == 1:  # several processes may have different numbers of batches
            self._deliver(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._deliver(trainer)
        for number, handler in self.handlers.items():
            signal.signal(number, handler)
        self.handlers = {}

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.handlers = {}  # Lightning puts back those from before the run
        if isinstance(exception, SIGTERMException):
            exception.code = SIGTERM_STATUS  # Lightning's is that of success

    def _deliver(self, trainer: Trainer) -> None:
        due = [number in self.received for number in self.handlers]
        if due and trainer.world_size > 1:
            own = torch.tensor(due, dtype=torch.int32, device=trainer.strategy.root_device)
            due = trainer.strategy.reduce(own, reduce_op="max").tolist()
        for (number, handler), is_due in zip(self.handlers.items(), due, strict=True):
            if not is_due:
                continue
            self.received.discard(number)
            if number == signal.SIGTERM:
                _save_last(trainer)
            handler(number, None)
            if number == signal.SIGTERM:
                raise SIGTERMException(SIGTERM_STATUS)


def _save_last(trainer: Trainer) -> None:
    """As if the epoch had ended. A user's own callback has `save_on_exception` for this."""
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, ModelCheckpoint) and callback.filename == "last":
            callback.on_train_epoch_end(trainer, trainer.lightning_module)
