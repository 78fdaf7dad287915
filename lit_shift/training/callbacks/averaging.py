"""An exponential moving average of the weights, which is what validation and checkpoints get.

Lightning's `WeightAveraging` does not serve here: it copies the module before `setup` has shaped
it, and a checkpoint that it writes during a validation, or of weights alone, is not the average.
"""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lit_shift._torch_private import foreach_copy_, foreach_lerp_
from lit_shift.storage.checkpoint import KEY, Checkpoint, uncompiled
from lit_shift.training.replay.callback import has_replayed

STATE = "moving_average"  # the key in the checkpoint's own part
Weights = dict[str, Tensor]


def _name(key: str) -> str:
    """Pruning splits `weight` into `weight_orig` and `weight_mask`, and later joins them again."""
    return uncompiled(key).removesuffix("_orig")


def _split(module: Any) -> tuple[Weights, Weights]:
    """The model's own memory, and its pruned weights' masks.

    Writes through `.data` do not outdate a hashed head's index.
    """
    state = module.model.state_dict()
    pruned = (key.removesuffix("_orig") for key in state if key.endswith("_orig"))
    masks = {_name(key): state.pop(f"{key}_mask") for key in [*pruned] if f"{key}_mask" in state}
    return {_name(k): v.data for k, v in state.items() if v.is_floating_point()}, masks


def _live(module: Any) -> Weights:
    return _split(module)[0]


def _widened(value: Tensor) -> Tensor:
    """A copy in which a step's small share is not rounded away."""
    return value.to(torch.promote_types(value.dtype, torch.float32), copy=True)


class MovingAverage(Callback):
    """Covers batch-norm's statistics too. The model holds the average in validation and at the end.

    After step n, counted from zero, the decay is at most (n + 1) / (n + 10), so that the first
    weights soon fade.
    """

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self.average: Weights = {}
        self.trained: Weights = {}  # the optimizer's weights, while the model holds the average
        self.pairs: tuple[list[Tensor], list[Tensor]] = [], []  # as `_aligned` gave them
        self.hook: RemovableHandle | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._forget()

    teardown = setup

    def _forget(self) -> None:
        if self.hook:
            self.hook.remove()
        self.average, self.trained, self.pairs, self.hook = {}, {}, ([], []), None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.average = {
            key: _widened(self.average.get(key, value).to(value.device))
            for key, value in _live(pl_module).items()
        }
        # Not in a callback's hook, before which another callback might save.
        self.hook = trainer.optimizers[0].register_step_post_hook(
            lambda *_: self._update(trainer, pl_module)
        )

    def _aligned(self, module: LightningModule) -> tuple[list[Tensor], list[Tensor]]:
        """The averages and the model's tensors.

        Rows from `add_classes` start as they are, and what is pruned is zero in the average too.
        """
        live, masks = _split(module)
        for key, value in live.items():
            if (old := self.average[key]).shape != value.shape:
                self.average[key] = torch.cat([old, _widened(value[len(old) :])])
        for key, mask in masks.items():
            self.average[key] *= mask
        return [self.average[key] for key in live], list(live.values())

    def _update(self, trainer: Trainer, module: LightningModule) -> None:
        """While steps are replayed, the model's tensors are those of the last eager one."""
        if not has_replayed(trainer):
            self.pairs = self._aligned(module)
        (averages, values), step = self.pairs, trainer.global_step
        values = [
            v if v.dtype == a.dtype else v.to(a.dtype)
            for a, v in zip(averages, values, strict=True)
        ]
        foreach_lerp_(averages, values, 1 - min(self.decay, (step + 1) / (step + 10)))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._aligned(pl_module)  # the last masks are gone when training ends

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.hook and not self.trained:
            self.trained = {key: value.clone() for key, value in _live(pl_module).items()}
            averages, values = self._aligned(pl_module)
            foreach_copy_(values, averages)

    on_train_end = on_validation_start

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.trained:
            live = _live(pl_module)
            foreach_copy_([live[key] for key in self.trained], [*self.trained.values()])
        self.trained = {}

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if self.hook:
            self.hook.remove()

    def save(self, checkpoint: Checkpoint, module: LightningModule) -> None:
        """The average becomes the checkpoint's weights. Resuming needs the trained ones too."""
        if not self.hook:
            return
        self._aligned(module)
        live, masks = _split(module)
        keys = {_name(key): key for key in checkpoint["state_dict"]}
        if "optimizer_states" in checkpoint:
            trained = (self.trained or live).items()
            checkpoint[KEY][STATE] = {
                "trained": {keys[k]: v * masks[k] if k in masks else v for k, v in trained}
            }
        checkpoint["state_dict"].update({keys[k]: v for k, v in self.average.items()})

    def resume(self, checkpoint: Checkpoint) -> None:
        """Undoes `save`. It is due even if this run keeps no average."""
        self._forget()
        if stored := checkpoint[KEY].get(STATE):
            weights = checkpoint["state_dict"]
            if self.decay:
                self.average = {_name(key): weights[key] for key in stored["trained"]}
            checkpoint["state_dict"] = {**weights, **stored["trained"]}
