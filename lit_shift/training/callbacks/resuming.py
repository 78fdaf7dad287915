"""Lets a run go on from any batch, to the weights that it would have reached unbroken.

Lightning restores the weights and the optimizer, and `LoopPosition` the place in the epoch. This
adds each process's random streams, accumulated gradients and hashed heads' indexes.
"""

import os
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from lit_shift.functional.row_grad import Factors, RowGrad
from lit_shift.training.random_streams import random_state, set_random_state
from lit_shift.training.workarounds import private
from lit_shift.training.workarounds.loop_position import resumes_training
from lit_shift.wta.head import heads_in
from lit_shift.wta.selection.selector import index_state, load_index_state

KEY = "lit_shift_processes"


def _stored(grad: Tensor) -> Tensor | dict[str, Any]:
    """A head's gradient stays in factors, from which the optimizer tells the rows to update."""
    if not isinstance(grad, RowGrad):
        return grad.cpu()
    if factors := grad.factors():
        return {"factors": [part.cpu() for part in factors], "refusal": grad.content.read_error}
    return grad.densified().cpu()


def _restored(grad: Tensor | dict[str, Any], parameter: Tensor) -> Tensor:
    if isinstance(grad, Tensor):
        return grad.to(parameter)
    factors = Factors(*(part.to(parameter.device) for part in grad["factors"]))
    return RowGrad.of(parameter, factors, grad["refusal"])


def _own_state(trainer: Trainer, module: LightningModule) -> dict[str, Any]:
    state = {"random": random_state(trainer.strategy.root_device), "heads": {}, "grads": {}}
    if trainer.is_last_batch:  # the optimizer has stepped, and the next epoch hashes afresh
        return state
    state["heads"] = {name: index_state(head) for name, head in heads_in(module).items()}
    if private.batches_begun(trainer) % trainer.accumulate_grad_batches:
        named = module.named_parameters()
        state["grads"] = {name: _stored(p.grad) for name, p in named if p.grad is not None}
    return state


def _restore(state: dict[str, Any], module: LightningModule) -> None:
    set_random_state(state["random"], module.device)
    for name, head in heads_in(module).items():
        load_index_state(head, state["heads"].get(name))
    for name, parameter in module.named_parameters():
        if name in state["grads"]:
            parameter.grad = _restored(state["grads"][name], parameter)


class ExactResume(Callback):
    def __init__(self) -> None:
        self.state: dict[str, Any] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.state = None

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        states: list[Any] = [_own_state(trainer, pl_module)]
        if trainer.world_size > 1 and dist.is_initialized():
            own, states = states[0], [None] * trainer.world_size
            dist.gather_object(own, states if trainer.is_global_zero else None)
        checkpoint[KEY] = states

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        states = checkpoint.get(KEY, [])
        if resumes_training(trainer, checkpoint) and len(states) == trainer.world_size:
            self.state = states[trainer.global_rank]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Only now are the heads there, and the gradients no longer cleared."""
        if self.state:
            _restore(self.state, pl_module)
        self.state = None


class EpochSeeds(Callback):
    """Dropout follows from the epoch, so a resumed run draws what an unbroken one does."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if seed := os.environ.get("PL_GLOBAL_SEED"):
            torch.manual_seed(hash((int(seed), trainer.current_epoch, trainer.global_rank)) % 2**32)
