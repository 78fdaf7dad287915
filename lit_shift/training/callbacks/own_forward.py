"""Finds out whether a subclass's `forward` changes its model's answers.

`Predictor` and the exports run the timm model alone, so they are right only if it does not.
"""

from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor
from torch.utils.hooks import RemovableHandle


class ForwardCheck(Callback):
    """Watches each validation's first batch go through the module and through its model."""

    def __init__(self) -> None:
        self.images: Tensor | None = None
        self.calls: list[list[Tensor]] = []
        self.hooks: list[RemovableHandle] = []

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == 0 and isinstance(batch, list | tuple) and isinstance(batch[0], Tensor):
            self.images = batch[0].clone()
            self.hooks = [m.register_forward_hook(self._note) for m in (pl_module.model, pl_module)]

    def _note(self, module: Any, args: tuple, out: Any) -> None:
        self.calls.append([x.clone() for x in (*args, out) if isinstance(x, Tensor)])

    def on_validation_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        if self.images is None:
            return
        is_plain = [*map(len, self.calls)] == [2, 2]
        if is_plain:
            (images, logits), (_given, answer) = self.calls
            is_plain = torch.equal(images, self.images) and torch.equal(logits, answer)
        pl_module._lineage.overrides_forward = not is_plain
        for hook in self.hooks:
            hook.remove()
        self.images, self.calls, self.hooks = None, [], []
