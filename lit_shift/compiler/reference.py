"""A network as its own layers, for a device without kernels."""

import copy
from typing import Any

import torch
from torch import Tensor

from lit_shift.compiler.folding import FoldedNetwork
from lit_shift.compiler.runner import Runner


class ReferenceRunner(Runner):
    def __init__(self, model: Any, network: FoldedNetwork, dtype: torch.dtype) -> None:
        super().__init__(model, torch.float32)
        own = copy.deepcopy(model).float().eval().requires_grad_(False)
        own.set_grad_checkpointing(False)
        self.own = [own]  # a list hides it from .to() and the state dict

    def run(self, x: Tensor) -> Tensor:
        # A hashed head keeps an index, so calls take turns.
        with self.guard.lock, torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            return self.own[0](x.float())
