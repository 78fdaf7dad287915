"""Mends the parts of a strategy that the user has left at Lightning's defaults."""

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO, TorchSyncBatchNorm

from lit_shift.training.workarounds import private
from lit_shift.training.workarounds.checkpoint_io import AtomicCheckpointIO
from lit_shift.training.workarounds.sync_batchnorm import TimmSyncBatchNorm


class SafeStrategy(Callback):
    """The two plugins' files say what would end them.

    A forked process that uses several threads waits for its parent's OpenMP workers for ever. A
    fork launcher that set one thread, as `DataLoader` does in its workers, would end that part.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = AtomicCheckpointIO()
        if type(private.layer_sync(trainer)) is TorchSyncBatchNorm:
            private.set_layer_sync(trainer, TimmSyncBatchNorm())
        if private.forks(trainer):
            torch.set_num_threads(1)
