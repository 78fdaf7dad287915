"""What every run of a Classifier gets, so that it fails early and loudly, and can be resumed."""

from typing import Any

import timm.optim
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.plugins import TorchCheckpointIO, TorchSyncBatchNorm
from lightning.pytorch.utilities.model_helpers import is_overridden

from lit_shift._errors import InputError
from lit_shift.training import muon
from lit_shift.training.averaging import MovingAverage
from lit_shift.training.checkpoint_io import AtomicCheckpointIO
from lit_shift.training.checkpoints import BestOfWholeRun
from lit_shift.training.divergence import DivergenceCheck
from lit_shift.training.held_out import HeldOutCheck
from lit_shift.training.resuming import ExactResume
from lit_shift.training.signals import DeferredSignals
from lit_shift.training.sync_batchnorm import TimmSyncBatchNorm
from lit_shift.training.transfer import FrozenStatistics


def check_strategy(name: str) -> None:
    """Takes a strategy's registered name, or that of its class."""
    if any(word in name.lower() for word in ("fsdp", "deepspeed", "modelparallel")):
        raise InputError(
            f"the strategy {name} shards the model, and Classifier could not load its "
            "checkpoints; use ddp"
        )


def check_optimizer(name: str, module: LightningModule, device_type: str) -> None:
    if name == muon.NAME:
        return
    info = timm.optim.get_optimizer_info(name)
    if info.second_order and not is_overridden("backward", module):
        raise InputError(
            f"the optimizer {name} needs second derivatives, which Classifier does not compute; "
            "use another, such as adamw"
        )
    package = str(info.opt_class).partition(".")[0]
    if package in ("apex", "bitsandbytes") and device_type != "cuda":
        raise InputError(
            f"the optimizer {name} needs CUDA, and this run is on {device_type}; use another, "
            "such as adamw"
        )
    try:
        timm.optim.get_optimizer_class(name)
    except ImportError as error:
        raise InputError(f"cannot use the optimizer {name}: {error}") from error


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


class Safeguards(Callback):
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        strategy = trainer.strategy
        if type(strategy.checkpoint_io) is TorchCheckpointIO:  # a user's own plugin stands
            strategy.checkpoint_io = AtomicCheckpointIO()
        if type(getattr(strategy, "_layer_sync", None)) is TorchSyncBatchNorm:
            strategy._layer_sync = TimmSyncBatchNorm()  # type: ignore[attr-defined]
        if strategy.launcher and strategy.launcher.is_interactive_compatible:
            torch.set_num_threads(1)  # a forked process would wait for its parent's OpenMP workers
        if stage == "fit" and (name := pl_module.hparams.get("optimizer")):
            check_optimizer(name, pl_module, strategy.root_device.type)
            check_averaging(trainer.callbacks, pl_module)  # type: ignore[attr-defined]

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A schedule has asked for the loader, and Lightning restores only one that it sets up."""
        if trainer.ckpt_path and not hasattr(trainer.train_dataloader, "seek"):
            trainer.fit_loop._combined_loader = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A loader of ours that was made without the trainer knows nothing of `overfit_batches`."""
        sampler: Any = getattr(trainer.train_dataloader, "sampler", None)
        if hasattr(sampler, "repeats"):
            sampler.repeats = bool(trainer.overfit_batches)  # type: ignore[attr-defined]


def safeguards(trainer: Trainer) -> list[Callback]:
    """The callbacks that the trainer lacks. It refuses a strategy before that is set up."""
    if trainer.state.fn == "fit":
        for kind in type(trainer.strategy).__mro__:
            check_strategy(kind.__name__)
    present = trainer.callbacks  # type: ignore[attr-defined]
    kinds = (
        Safeguards,
        DivergenceCheck,
        ExactResume,
        DeferredSignals,
        HeldOutCheck,
        BestOfWholeRun,
    )
    return [kind() for kind in kinds if not any(isinstance(c, kind) for c in present)]
