"""Keeps the processes that share a sharded head in step."""

import math
import multiprocessing
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lit_shift._torch_private import overflow_flags
from lit_shift.training.sharding import sharded_heads


class InStep(Callback):
    """Evaluation gives some processes a batch fewer. They serve the others with empty batches."""

    def __init__(self) -> None:
        self.remaining = self.extra = 0.0

    def _begin(self, trainer: Trainer, batches: Any) -> None:
        self.remaining = sum(batches) if isinstance(batches, list) else batches
        own = torch.tensor(self.remaining, dtype=torch.float64, device=trainer.strategy.root_device)
        self.extra = float(trainer.strategy.reduce(own, reduce_op="max")) - self.remaining

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        sanity = trainer.sanity_checking
        self._begin(trainer, trainer.num_sanity_val_batches if sanity else trainer.num_val_batches)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer, trainer.num_test_batches)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer, trainer.num_predict_batches)

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        self.remaining -= 1
        if self.remaining or not math.isfinite(self.extra):
            return
        with trainer.precision_plugin.forward_context():
            for head in [*sharded_heads(pl_module).values()] * int(self.extra):
                head(head.weight.new_empty(0, head.in_features))

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Under `ddp_spawn` and `ddp_fork`, the weights go back to a parent that has them whole."""
        if multiprocessing.parent_process():
            for name, head in sharded_heads(pl_module).items():
                pl_module.set_submodule(name, head.whole())


class SkipTogether(Callback):
    """A gradient scaler sees only its own process's rows of the head.

    If any of them overflow, all processes skip the step and lower their scale.
    """

    def on_before_optimizer_step(
        self, trainer: Any, pl_module: LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        for found in overflow_flags(trainer.precision_plugin.scaler, optimizer):
            found.copy_(trainer.strategy.reduce(found, reduce_op="max"))
