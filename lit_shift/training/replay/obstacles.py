"""What forbids a graph: whatever must run Python during a step, or differs from step to step."""

from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden

from lit_shift._torch_private import has_global_hooks, has_gradient_hooks, has_hooks, is_compiled
from lit_shift.training.replay import graph, update
from lit_shift.training.trainers import has_scaler
from lit_shift.wta.head import heads_in

HOOKS_IN_A_STEP = (
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)


def is_hooked(module: torch.nn.Module) -> bool:
    return (
        has_global_hooks()
        or any(map(has_hooks, module.modules()))
        or any(map(has_gradient_hooks, module.parameters()))
    )


def _of_trainer(trainer: Any) -> Iterator[str]:
    if type(trainer.strategy) is not SingleDeviceStrategy:
        yield f"the strategy is {type(trainer.strategy).__name__}"
    if type(trainer.precision_plugin) not in (Precision, MixedPrecision) or has_scaler(trainer):
        yield "the precision is neither 32-true nor bf16-mixed"
    if trainer.accumulate_grad_batches != 1:
        yield "gradients are accumulated"
    if torch.is_anomaly_enabled():
        yield "detect_anomaly is set"
    # A replayed update is a fused one, which rounds otherwise. A resumed run would then differ.
    if torch.are_deterministic_algorithms_enabled():
        yield "the run is to be deterministic"
    for callback in trainer.callbacks:
        for hook in HOOKS_IN_A_STEP:
            if is_overridden(hook, callback):
                yield f"{type(callback).__name__} has {hook}"


def _of_module(module: Any) -> Iterator[str]:
    if module._is_customised():
        yield "a subclass of Classifier, or a replaced method, may run its own Python in a step"
    if heads_in(module):
        yield "a hashed head decides on the host when to rehash and to probe"
    if any(is_compiled(layer) or "forward" in vars(layer) for layer in module.modules()):
        yield "the model is compiled, or has a replaced forward"
    if is_hooked(module):
        yield "a layer or a parameter has a hook"
    if any(getattr(layer, "grad_checkpointing", False) for layer in module.modules()):
        yield "activations are checkpointed"
    if any(parameter.dtype != torch.float32 for parameter in module.parameters()):
        yield "not all weights are float32"


def _of_optimizer(optimizer: torch.optim.Optimizer) -> Iterator[str]:
    if type(optimizer) not in update.CAPTURABLE:
        yield f"the optimizer is {type(optimizer).__name__}"
    if not (update.has_one_rate(optimizer) and update.has_one_count(optimizer)):
        yield "the parameters differ in their rates or their numbers of steps"


def obstacles(module: Any) -> Iterator[str]:
    """Each completes "since ...". Only the first is to be asked for."""
    yield from _of_trainer(module.trainer)
    yield from _of_module(module)
    yield from _of_optimizer(module.trainer.optimizers[0])
    if not graph.has_room(module.trainer.strategy.root_device):
        yield f"they take over {graph.MOST_MEMORY:.0%} of the GPU's memory"
