"""An exponential moving average of the weights, which is what validation and checkpoints get.

Lightning's `WeightAveraging` does not serve here: it copies the module before `setup` has shaped
it, and a checkpoint that it writes during a validation, or of weights alone, is not the average.
"""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lit_shift.storage.checkpoint import KEY, Checkpoint, uncompiled

STATE = "moving_average"  # the key in the checkpoint's own part
Weights = dict[str, Tensor]


def _live(module: Any) -> Weights:
    """The model's own memory. Writes through `.data` do not outdate a hashed head's index."""
    state = module.model.state_dict().items()
    return {uncompiled(key): value.data for key, value in state if value.is_floating_point()}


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
        self.hook: RemovableHandle | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._forget()

    teardown = setup

    def _forget(self) -> None:
        if self.hook:
            self.hook.remove()
        self.average, self.trained, self.hook = {}, {}, None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.average = {
            key: _widened(self.average.get(key, value).to(value.device))
            for key, value in _live(pl_module).items()
        }
        # Not in a callback's hook, before which another callback might save.
        self.hook = trainer.optimizers[0].register_step_post_hook(
            lambda *_: self._update(pl_module, trainer.global_step)
        )

    def _aligned(self, module: LightningModule) -> tuple[list[Tensor], list[Tensor]]:
        """The averages and the model's tensors. Rows from `add_classes` start as they are."""
        live = _live(module)
        for key, value in live.items():
            if (old := self.average[key]).shape != value.shape:
                self.average[key] = torch.cat([old, _widened(value[len(old) :])])
        return [self.average[key] for key in live], list(live.values())

    def _update(self, module: LightningModule, step: int) -> None:
        averages, values = self._aligned(module)
        values = [value.to(own.dtype) for own, value in zip(averages, values, strict=True)]
        torch._foreach_lerp_(averages, values, 1 - min(self.decay, (step + 1) / (step + 10)))

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.hook and not self.trained:
            self.trained = {key: value.clone() for key, value in _live(pl_module).items()}
            averages, values = self._aligned(pl_module)
            torch._foreach_copy_(values, averages)

    on_train_end = on_validation_start

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.trained:
            torch._foreach_copy_(list(_live(pl_module).values()), list(self.trained.values()))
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
        if "optimizer_states" in checkpoint:
            checkpoint[KEY][STATE] = {"trained": self.trained or _live(module)}
        checkpoint["state_dict"].update(self.average)

    def resume(self, checkpoint: Checkpoint) -> None:
        """Undoes `save`. It is due even if this run keeps no average."""
        self._forget()
        if stored := checkpoint[KEY].get(STATE):
            weights = checkpoint["state_dict"]
            self.average = {key: weights[key] for key in stored["trained"]} if self.decay else {}
            checkpoint["state_dict"] = {**weights, **stored["trained"]}
