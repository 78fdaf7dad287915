"""The callbacks of a Classifier's run. Lightning calls them in this order, after the user's."""

from collections.abc import Sequence
from functools import wraps
from typing import Any

from lightning.pytorch import Callback

from lit_shift.training import sharding
from lit_shift.training.callbacks.best_and_last import best_and_last
from lit_shift.training.callbacks.checks import SettingsCheck, check_strategy
from lit_shift.training.callbacks.device import DeviceBatches
from lit_shift.training.callbacks.divergence import DivergenceCheck
from lit_shift.training.callbacks.final_weights import FinalWeights
from lit_shift.training.callbacks.frozen import FrozenStatistics
from lit_shift.training.callbacks.held_out import HeldOutCheck
from lit_shift.training.callbacks.in_step import InStep, SkipTogether
from lit_shift.training.callbacks.own_forward import ForwardCheck
from lit_shift.training.callbacks.resuming import EpochSeeds, ExactResume
from lit_shift.training.callbacks.sample_grid import SampleGrid
from lit_shift.training.callbacks.throughput import Throughput
from lit_shift.training.replay import callback as replay
from lit_shift.training.trainers import callback_of, has_scaler
from lit_shift.training.workarounds.best_checkpoints import BestOfWholeRun
from lit_shift.training.workarounds.loaders import RepeatedBatches, RestoredLoader
from lit_shift.training.workarounds.logging import LossInBar
from lit_shift.training.workarounds.loop_position import LoopPosition
from lit_shift.training.workarounds.rate_finder import FoundRate
from lit_shift.training.workarounds.signals import DeferredSignals
from lit_shift.training.workarounds.strategy import SafeStrategy
from lit_shift.training.wta_callback import HeadMonitor


def callbacks_for(module: Any) -> list[Callback]:
    return _needed(module) + best_and_last(module.trainer)


def keep_defaults(subclass: Any) -> None:
    """Lets its own `configure_callbacks` leave `super()` out, as Lightning's examples do.

    Options such as `ema_decay` would otherwise do nothing.
    """
    configure = subclass.configure_callbacks

    @wraps(configure)
    def completed(module: Any) -> list[Callback]:
        given = configure(module) or []
        own = [*given] if isinstance(given, Sequence) else [given]
        return own + [c for c in _needed(module) if not any(isinstance(o, type(c)) for o in own)]

    if not hasattr(configure, "keeps_defaults"):  # else it is inherited
        vars(completed)["keeps_defaults"] = True
        subclass.configure_callbacks = completed


def _needed(module: Any) -> list[Callback]:
    """Those that its trainer lacks. A strategy is refused here, before it is set up."""
    trainer, head = module.trainer, module.hparams["head"]
    if trainer.state.fn == "fit":
        for kind in type(trainer.strategy).__mro__:
            check_strategy(kind.__name__)
    shards = sharding.is_asked(module.hparams)
    callbacks = [
        SafeStrategy(),
        SettingsCheck(),
        RestoredLoader(),
        RepeatedBatches(),
        DivergenceCheck(),
        LoopPosition(),
        ExactResume(),
        DeferredSignals(),
        HeldOutCheck(),
        BestOfWholeRun(),
        module._average if module._average.decay else None,
        DeviceBatches(),
        LossInBar(),
        Throughput(),
        FinalWeights(),
        SampleGrid(),
        ForwardCheck() if module._has_forward else None,
        FrozenStatistics() if module._lineage.is_frozen else None,
        InStep() if shards else None,
        SkipTogether() if shards and has_scaler(trainer) and trainer.world_size > 1 else None,
        HeadMonitor.of(head) if head is not None else None,
        EpochSeeds(),
        FoundRate(),
        replay.StepReplay() if replay.is_wanted(trainer) else None,
    ]
    # The average is this module's own, and replaces that of another.
    return [
        c for c in callbacks if c and (c is module._average or not callback_of(trainer, type(c)))
    ]
