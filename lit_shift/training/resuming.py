"""Lets a run go on from any batch, to the weights that it would have reached unbroken.

Lightning restores the weights, the optimizer and its counters. This adds the place in the epoch,
and each process's random streams, accumulated gradients and hashed heads' indexes.
"""

import random
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch import Tensor

from lit_shift.functional.row_grad import Factors, RowGrad
from lit_shift.wta.head import heads_in
from lit_shift.wta.selection.selector import index_state, load_index_state

KEY = "lit_shift_processes"


def _random_state(device: torch.device) -> dict[str, Any]:
    kind, key, *rest = np.random.get_state()
    state = {"python": random.getstate(), "numpy": (kind, np.asarray(key).tolist(), *rest)}
    if device.type in ("cuda", "mps"):
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return {**state, "cpu": torch.get_rng_state()}


def _set_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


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
    state = {"random": _random_state(trainer.strategy.root_device), "heads": {}, "grads": {}}
    if trainer.is_last_batch:  # the optimizer has stepped, and the next epoch hashes afresh
        return state
    state["heads"] = {name: index_state(head) for name, head in heads_in(module).items()}
    if (trainer.fit_loop.batch_idx + 1) % trainer.accumulate_grad_batches:
        named = module.named_parameters()
        state["grads"] = {name: _stored(p.grad) for name, p in named if p.grad is not None}
    return state


def _restore(state: dict[str, Any], module: LightningModule) -> None:
    _set_random_state(state["random"], module.device)
    for name, head in heads_in(module).items():
        load_index_state(head, state["heads"].get(name))
    for name, parameter in module.named_parameters():
        if name in state["grads"]:
            parameter.grad = _restored(state["grads"][name], parameter)


def _counts(done: int, begun: int = 0) -> dict[str, int]:
    return {"ready": done + begun, "started": done + begun, "processed": done, "completed": done}


def _is_interrupted(progress: dict[str, Any]) -> bool:
    return progress["current"]["ready"] != progress["current"]["completed"]


def _settle(loop: dict[str, Any]) -> int:
    """Puts a saved loop at the start of an epoch or between two of its batches, which it counts.

    Lightning counts an epoch that `max_time` or `max_steps` cut short as done, and loses count when
    it resumes from an epoch's last batch.
    """
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    validation = loop["epoch_loop.val_loop.batch_progress"]
    epoch, done = epochs["current"]["started"] - 1, batches["current"]["processed"]
    is_last = batches["is_last_batch"] and done == batches["current"]["ready"]
    may_owe_validation = _is_interrupted(batches) or _is_interrupted(validation)
    # A loader that keeps no state would serve one more batch, if no validation turns out to be due.
    if is_last and not (may_owe_validation and "combined_loader" in loop["state_dict"]):
        epochs.update(total=_counts(epoch + 1), current=_counts(epoch + 1))
        done, is_last, may_owe_validation = 0, False, False
    else:
        epochs.update(total=_counts(epoch, begun=1), current=_counts(epoch, begun=1))
    total = _counts(batches["total"]["processed"])
    batches.update(total=total, current=_counts(done), is_last_batch=is_last)
    validation.update(total=_counts(0, begun=may_owe_validation), current=_counts(0))
    return done


class ExactResume(Callback):
    """The loader's part is `seek(epoch, batches)`, which lit_shift's own have."""

    def __init__(self) -> None:
        self.batches: int | None = None
        self.state: dict[str, Any] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.batches = self.state = None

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
        if trainer.state.fn != "fit" or "loops" not in checkpoint:
            return
        loop = checkpoint["loops"]["fit_loop"]
        epochs = loop["epoch_progress"]["current"]
        if not 0 < epochs["started"] == epochs["ready"]:  # saved before an epoch, as by the tuner
            return
        self.batches, states = _settle(loop), checkpoint.get(KEY, [])
        if len(states) == trainer.world_size:
            self.state = states[trainer.global_rank]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Only now are the loader and the heads there, and the gradients no longer cleared."""
        loader: Any = trainer.train_dataloader
        if hasattr(loader, "seek") and self.batches is not None:
            # Under `limit_train_batches`, the epoch's last batch is not the loader's.
            loader.seek(
                trainer.current_epoch, len(loader) if trainer.is_last_batch else self.batches
            )
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if self.batches and isinstance(callback, GradientAccumulationScheduler):
                callback.on_train_epoch_start(trainer)  # Lightning does not start the epoch again
        if self.state:
            _restore(self.state, pl_module)
        self.state = None

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        """The loggers' step is one off after a restart, depending on the hook that saved."""
        if self.batches is not None and pl_module.automatic_optimization:
            steps = {"_batches_that_stepped": trainer.global_step}
            trainer.fit_loop.epoch_loop.on_load_checkpoint(steps)
        self.batches = None
