"""Questions to a `Trainer`."""

from typing import Any, TypeVar

from lightning.pytorch import Callback, LightningModule, Trainer

Kind = TypeVar("Kind", bound=Callback)


def trainer_of(module: LightningModule) -> Trainer | None:
    try:
        trainer = module.trainer
    except RuntimeError:
        return None
    return trainer if isinstance(trainer, Trainer) else None  # Fabric has a stand-in


def callback_of(trainer: Any, kind: type[Kind]) -> Kind | None:
    return next((callback for callback in trainer.callbacks if isinstance(callback, kind)), None)


def has_scaler(trainer: Trainer) -> bool:
    return getattr(trainer.precision_plugin, "scaler", None) is not None


def is_on_host(trainer: Trainer) -> bool:
    return trainer.strategy.root_device.type == "cpu"


def has_logging_step(trainer: Any) -> bool:
    """At a batch's end: whether the loggers read the device now, so that a wait costs no more."""
    every = trainer.log_every_n_steps
    return bool(every) and trainer.global_step % every == 0
