"""Every private name of Lightning that the package uses. None has a public equal in 2.6.

The members of its loops and launchers count too, since their classes are private.
tests/training/test_lightning_private.py checks each against the installed Lightning.
"""

import signal
from multiprocessing.process import BaseProcess
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.plugins import LayerSync


def log_present_hparams(module: LightningModule) -> None:
    """Loggers would get the copy that `save_hyperparameters` made, before ours were made plain."""
    module._hparams_initial = dict(module.hparams)  # type: ignore[assignment]


def layer_sync(trainer: Trainer) -> LayerSync | None:
    return getattr(trainer.strategy, "_layer_sync", None)


def set_layer_sync(trainer: Any, plugin: LayerSync) -> None:
    trainer.strategy._layer_sync = plugin


def set_up_train_loader(trainer: Trainer) -> None:
    """Gives `num_training_batches` its value, even in a run without an end."""
    trainer.fit_loop.setup_data()


def forget_train_loader(trainer: Trainer) -> None:
    trainer.fit_loop._combined_loader = None


def batches_begun(trainer: Trainer) -> int:
    """In this epoch."""
    return trainer.fit_loop.batch_idx + 1


def set_loggers_step(trainer: Trainer, step: int) -> None:
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def _nothing() -> None:
    pass


def set_sigterm_broadcast(trainer: Any, is_on: bool) -> None:
    """Lightning's own check under DDP, before every batch."""
    vars(trainer.fit_loop.epoch_loop).pop("_broadcast_sigterm_tensor", None)
    if not is_on:
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = _nothing


def checks_each_step(timer: Timer) -> bool:
    return timer._interval == "step" and timer._duration is not None


def set_checks_each_step(timer: Timer, is_on: bool) -> None:
    """Else it broadcasts whether the time is up only in `on_train_epoch_end`."""
    timer._interval = "step" if is_on else "epoch"


def forks(trainer: Trainer) -> bool:
    launcher = trainer.strategy.launcher
    return bool(launcher and launcher.is_interactive_compatible)


def only_waits(trainer: Trainer) -> bool:
    """Whether this process has spawned or forked all the ranks, and is none of them."""
    launched = getattr(trainer.strategy.launcher, "procs", ())
    return any(isinstance(process, BaseProcess) for process in launched)


def signal_launched(trainer: Trainer, number: signal.Signals) -> None:
    if launcher := trainer.strategy.launcher:
        launcher.kill(number)
