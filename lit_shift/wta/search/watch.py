"""Notices that a weight has changed, without reading all of it.

Most writes bump the weight's version. Fused optimizers and writes through `.data` do not, and torch
has a hook for the first kind alone. So the first watch also gives `nn.Parameter` a `data` property,
which does what the inherited one does, and ends the watch on that parameter.
"""

import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from lit_shift import native
from lit_shift._torch_private import version_of

SLICE_ROWS = 64
# A GPU's slice has a row for so many weights, and so takes about an eighth of the codes' traffic.
# A replayed CUDA graph goes round torch, and its step must show although it changes few rows.
GPU_WEIGHTS_PER_ROW, LEAST_SLICES = 2048, 8
# By the weight's id, since a weak reference to a tensor would stop `swap_tensors`.
_watches: "weakref.WeakValueDictionary[int, Watch]" = weakref.WeakValueDictionary()


def stamp_of(weight: Tensor) -> tuple[Any, ...]:
    """What changes with an ordinary write."""
    return id(weight), weight.data_ptr(), weight.shape, weight.dtype, version_of(weight)


class Watch:
    """For writes that the stamp misses. Each call also checks a column of another slice of rows.

    So a write that goes round torch shows at once if it is to all rows, and otherwise after a turn.
    """

    def __init__(self, weight: Tensor) -> None:
        rows, count = weight.detach().flatten(1), -(-len(weight) // SLICE_ROWS)
        if native.uses_cuda_kernels(weight):
            count = min(count, -(-GPU_WEIGHTS_PER_ROW // rows.size(1)))
        turn = range(max(count, LEAST_SLICES))
        slices = (rows[number % count :: count, number % rows.size(1)] for number in turn)
        self.slices, self.calls = [(each, each.clone()) for each in slices], 0
        self.stamp = stamp_of(weight)

    @staticmethod
    def of(weight: Tensor) -> "Watch":
        """Heads that share a weight share its watch."""
        _hook_torch()
        watch = _watches.get(id(weight))
        if not (watch and watch.stamp == stamp_of(weight) and watch.is_intact()):
            _end(weight)
            watch = _watches[id(weight)] = Watch(weight)
        return watch

    def is_intact(self) -> bool:
        if slices := self.slices:
            self.calls += 1
            if not torch.equal(*slices[self.calls % len(slices)]):
                self.slices = []
        return bool(self.slices)

    def fetch(self, numbers: Tensor) -> list[int] | None:
        """These numbers, if it is intact. A GPU is waited for once, for both."""
        if not (slices := self.slices) or not native.uses_cuda_kernels(numbers):
            return numbers.tolist() if self.is_intact() else None
        self.calls += 1
        changes = torch.ne(*slices[self.calls % len(slices)]).sum(0, keepdim=True)
        *fetched, changed = torch.cat([numbers, changes]).tolist()
        if changed:
            self.slices = []
        return fetched if self.slices else None


def _end(weight: Tensor) -> None:
    if watch := _watches.get(id(weight)):
        watch.slices = []


@torch.compiler.disable
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups if _watches else ():
        for parameter in group["params"]:
            if id(parameter) in _watches and parameter.grad is not None:
                _end(parameter)


@cache
def _hook_torch() -> None:
    inherited: Any = nn.Parameter.data

    def read(parameter: Tensor) -> Tensor:
        _end(parameter)
        return inherited.__get__(parameter)

    def write(parameter: Tensor, new: Tensor) -> None:
        _end(parameter)
        inherited.__set__(parameter, new)

    nn.Parameter.data = property(read, write)  # type: ignore[assignment]
    register_optimizer_step_post_hook(_after_step)
