"""Refuses, before a run begins, what could not work."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging

from lit_shift._errors import InputError
from lit_shift.training import optimizers
from lit_shift.training.callbacks.averaging import MovingAverage
from lit_shift.training.callbacks.frozen import FrozenStatistics


def check_strategy(name: str) -> None:
    """Takes a strategy's registered name, or that of its class."""
    if any(word in name.lower() for word in ("fsdp", "deepspeed", "modelparallel")):
        raise InputError(
            f"the strategy {name} shards the model, and Classifier could not load its "
            "checkpoints; use ddp"
        )


def check_averaging(callbacks: list[Callback], module: LightningModule) -> None:
    """With Lightning's averaging callbacks, two of `Classifier`'s options would spoil the model."""

    def has(kind: Any) -> bool:
        return any(isinstance(callback, kind) for callback in callbacks)

    if has(MovingAverage) and has(StochasticWeightAveraging | WeightAveraging):
        raise InputError("ema_decay and a callback would both average the weights; keep one")
    has_norms = StochasticWeightAveraging.pl_module_contains_batch_norm(module)
    if has(FrozenStatistics) and has(StochasticWeightAveraging) and has_norms:
        raise InputError(
            "StochasticWeightAveraging erases the batch-norm statistics that freeze_backbone "
            "keeps; average with ema_decay"
        )


class SettingsCheck(Callback):
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and (name := pl_module.hparams.get("optimizer")):
            optimizers.check_usable(name, pl_module, trainer.strategy.root_device.type)
            check_averaging(trainer.callbacks, pl_module)  # type: ignore[attr-defined]
