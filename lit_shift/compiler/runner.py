"""The interface of inference's back ends, and the checks that all of them share."""

import copy
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from lit_shift._errors import InputError
from lit_shift.compiler.forking import ForkGuard
from lit_shift.native import is_tracing

_NOT_SAVED = "an optimized model is made at start-up; save or copy the model that it was made of"


class Runner(nn.Module):
    """Gives float32 results without gradients. `dtype` is the type in which it computes.

    A back end is a subclass that is made as `Subclass(model, network, dtype)`, from a model, its
    `FoldedNetwork` and the type asked for, and implements `run`. `optimize.RUNNERS` lists them.
    """

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self.training = dtype, False
        self.device, self.in_chans = model.stem.conv.weight.device, model.stem.conv.in_channels
        self.guard, self.feature_info = ForkGuard(), copy.deepcopy(model.feature_info)

    def forward(self, x: Tensor) -> Any:
        if is_tracing(x):
            raise InputError("trace or export the model itself, not its optimized form")
        if self.guard.inherited and self.device.type != "cpu":
            raise RuntimeError(
                f"this model was optimized on {self.device}, which a forked process cannot use; "
                "start the process with 'spawn', and optimize the model there"
            )
        shape = x.shape
        if len(shape) != 4 or shape[1] != self.in_chans or not (shape[2] and shape[3]):
            raise InputError(
                f"expected images of shape [batch, {self.in_chans}, height, width], "
                f"got {list(shape)}"
            )
        if x.device != self.device:
            raise InputError(
                f"the images are on {x.device}, and the model was optimized on {self.device}"
            )
        if not x.is_floating_point():
            raise InputError(f"expected normalised floating-point images, got {x.dtype}")
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.run)(x)
        return self.run(x)

    def run(self, x: Tensor) -> Any:
        """The result for images that `forward` has checked. Any thread may call it."""
        raise NotImplementedError

    def train(self, mode: bool = True) -> "Runner":
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Inside another module it is derived state. Alone, its empty state would lose a model."""
        if not prefix:
            raise InputError(_NOT_SAVED)

    def __getstate__(self) -> NoReturn:
        raise InputError(_NOT_SAVED)

    def extra_repr(self) -> str:
        return f"device={self.device}, dtype={self.dtype}"
