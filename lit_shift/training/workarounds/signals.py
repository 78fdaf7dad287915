"""Holds SIGTERM and SLURM's requeue signal back until every process is between two batches.

Lightning acts on them at once. It then saves in the middle of an update, and its broadcast crashes
or hangs whichever collective the signal has interrupted. It also waits for the device before every
batch. This ends with https://github.com/Lightning-AI/pytorch-lightning/issues/20806 and
https://github.com/Lightning-AI/pytorch-lightning/issues/21487.

`max_time` joins their vote, since its own broadcast waits for the device after every batch.
"""

import signal
import threading
from collections import deque
from itertools import compress
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, Timer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lit_shift.training.trainers import is_on_host
from lit_shift.training.workarounds import private

SIGTERM_STATUS = 128 + signal.SIGTERM
LAG = 2  # batches, after which an accelerator's votes are read, while it has later work queued


def _vote(trainer: Trainer, own: list[bool]) -> tuple[torch.Tensor, Any]:
    """Whether any process has each reason. The answer is on the host once the event is past."""
    device = trainer.strategy.root_device
    votes = torch.zeros(len(own), dtype=torch.int32, device=device)
    for vote, is_received in zip(votes, own, strict=True):
        if is_received:
            vote.fill_(1)
    answer = trainer.strategy.reduce(votes, reduce_op="max").to("cpu", non_blocking=True)
    event = torch.get_device_module(device).Event()
    event.record()
    return answer, event


class DeferredSignals(Callback):
    """A signal to any process counts for all. SIGTERM saves `last.ckpt`, and ends in failure."""

    def __init__(self) -> None:
        self.handlers: dict[int, Any] = {}
        self.received: set[int] = set()
        self.timers: list[Timer] = []
        self.votes: deque[tuple[torch.Tensor, Any]] = deque()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.handlers, self.received = {}, set()
        if trainer.world_size > 1 and not is_on_host(trainer):
            callbacks = trainer.callbacks  # type: ignore[attr-defined]
            self.timers = [c for c in callbacks if type(c) is Timer and private.checks_each_step(c)]
        for timer in self.timers:
            private.set_checks_each_step(timer, is_on=False)
        if threading.current_thread() is not threading.main_thread():
            return
        cluster = getattr(trainer.strategy, "cluster_environment", None)
        requeue = getattr(cluster, "requeue_signal", getattr(signal, "SIGUSR1", None))
        for number in (requeue, signal.SIGTERM):
            if number and callable(signal.getsignal(number)):
                self.handlers[number] = signal.signal(number, lambda n, _: self.received.add(n))
        if signal.SIGTERM in self.handlers:
            private.set_sigterm_broadcast(trainer, is_on=False)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._deliver(trainer, lag=0 if is_on_host(trainer) or trainer.is_last_batch else LAG)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.world_size == 1:  # several processes may have different numbers of batches
            self._deliver(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._deliver(trainer)
        for number, handler in self.handlers.items():
            signal.signal(number, handler)
        self._end(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._end(trainer)  # Lightning puts back the handlers from before the run
        if isinstance(exception, SIGTERMException):
            exception.code = SIGTERM_STATUS  # Lightning's is that of success

    def _end(self, trainer: Trainer) -> None:
        for timer in self.timers:
            private.set_checks_each_step(timer, is_on=True)
        self.handlers, self.timers, self.votes = {}, [], deque()
        private.set_sigterm_broadcast(trainer, is_on=True)

    def _due(self, trainer: Trainer, lag: int) -> list[bool]:
        """For each handler, and then for each timer. The first process's clock counts."""
        own = [number in self.received for number in self.handlers]
        own += [trainer.is_global_zero and (t.time_remaining() or 0) <= 0 for t in self.timers]
        if not own or trainer.world_size == 1:
            return own
        self.votes.append(_vote(trainer, own))
        due = [False] * len(own)
        while len(self.votes) > (0 if any(due) else lag):  # later votes would repeat a signal
            answer, event = self.votes.popleft()
            event.synchronize()
            due = [any(pair) for pair in zip(due, answer.tolist(), strict=True)]
        return due

    def _deliver(self, trainer: Trainer, lag: int = 0) -> None:
        due = self._due(trainer, lag)
        for timer in [*compress(self.timers, due[len(self.handlers) :])]:
            self.timers.remove(timer)
            private.set_checks_each_step(timer, is_on=True)
            timer.on_train_batch_end(trainer)
        for number, handler in compress(self.handlers.items(), due):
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
