"""Training speed, as a logged metric."""

import time
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer


class Throughput(Callback):
    """Logs each epoch's images per second over all devices, and its share of time between steps.

    That share bounds the wait for data. Loading counts in both, and validation does not.
    """

    def __init__(self) -> None:
        self.images, self.seconds, self.clock = 0, 0.0, time.perf_counter()
        self.waited = 0.0

    def _restart_clock(self) -> None:
        self.clock = time.perf_counter()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restart_clock()

    on_train_start = on_train_epoch_start  # a run may resume inside an epoch

    def _add_queued_steps(self, trainer: Trainer) -> None:
        """The host runs ahead of a GPU."""
        if self.images and (device := trainer.strategy.root_device).type == "cuda":
            self._restart_clock()
            torch.cuda.synchronize(device)
            self.seconds += time.perf_counter() - self.clock

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._add_queued_steps(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restart_clock()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self.waited += time.perf_counter() - self.clock

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.images += len(batch[0]) * trainer.world_size
        self.seconds += time.perf_counter() - self.clock
        self._restart_clock()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._add_queued_steps(trainer)
        if self.images:
            pl_module.log("train/images_per_second", self.images / self.seconds, sync_dist=True)
            pl_module.log("train/data_wait", self.waited / self.seconds, sync_dist=True)
        self.images, self.seconds, self.waited = 0, 0.0, 0.0
