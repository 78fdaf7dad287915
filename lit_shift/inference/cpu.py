"""A network as one native call on a CPU."""

import copy
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from timm.layers import ClassifierHead
from torch import Tensor, nn

from lit_shift import native
from lit_shift.inference.folding import Block, Conv
from lit_shift.inference.program import Planner, fits_pairs
from lit_shift.inference.runner import Runner
from lit_shift.models.fusion import is_stock
from lit_shift.wta import WTAHashHead


def _averages(head: Any) -> bool:
    """Whether the head is its classifier on each channel's mean."""
    return (
        is_stock(head, ClassifierHead)
        and all(is_stock(m, type(m)) for m in head.modules() if m is not head.fc)
        and head.global_pool.pool_type == "avg"
        and isinstance(head.global_pool.flatten, nn.Flatten)
        and type(head.drop) is nn.Dropout
    )


def _is_dense(fc: Any) -> bool:
    if is_stock(fc, WTAHashHead):
        return fc.settings["exact_eval"] or not fc.hashes
    return is_stock(fc, nn.Linear)


class CpuNetwork(Runner):
    def __init__(self, model: Any, dtype: torch.dtype, stem: Conv, blocks: Sequence[Block]) -> None:
        kernels = native.kernels()
        self.pairs = dtype == torch.bfloat16 and kernels.has_bfloat16() and fits_pairs(stem, blocks)
        super().__init__(model, torch.bfloat16 if self.pairs else torch.float32)
        self.program = Planner(1 + self.pairs).plan(stem, blocks)
        self.network = kernels.network.default
        self.width = blocks[-1].width if blocks else len(stem.weight)
        self.reduction = 2 ** sum(c.stride - 1 for c in (stem, *(b.second for b in blocks)))
        # A call takes a buffer for itself, so there are as many as calls have ever overlapped.
        self.spare: deque[Tensor] = deque()

        # What the kernels do not cover runs as a copy of the model's own modules.
        self.averages, self.lock = _averages(model.head), threading.Lock()
        rest = copy.deepcopy(model.head.fc if self.averages else model.head)
        rest = rest.float().eval().requires_grad_(False)
        self.classifier: tuple[Tensor | None, Tensor | None] = (None, None)
        self.rest: list[nn.Module] = []  # a list hides them from .to() and the state dict
        if self.averages and _is_dense(rest):
            self.classifier, self.width = (rest.weight.contiguous(), rest.bias), len(rest.weight)
        elif not is_stock(rest, nn.Identity):
            self.rest.append(rest)

    def run(self, x: Tensor) -> Tensor:
        x = x.detach().float().contiguous()
        size = () if self.averages else (-(-side // self.reduction) for side in x.shape[2:])
        out = x.new_empty(x.size(0), self.width, *size)
        try:
            buffer = self.spare.pop()
        except IndexError:
            buffer = x.new_empty(0)
        while room := self.network(x, self.program, self.pairs, *self.classifier, buffer, out):
            buffer = x.new_zeros(room)
        self.spare.append(buffer)
        for module in self.rest:
            with self.lock, torch.autocast("cpu", enabled=False):  # a hashed head keeps an index
                out = module(out)
        return out
