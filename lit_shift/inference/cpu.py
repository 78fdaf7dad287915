"""A network as one native call on a CPU."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lit_shift import native
from lit_shift.inference.folding import Block, Conv
from lit_shift.inference.head import Head
from lit_shift.inference.program import Planner, fits_pairs
from lit_shift.inference.runner import Runner


class CpuNetwork(Runner):
    def __init__(self, model: Any, dtype: torch.dtype, stem: Conv, blocks: Sequence[Block]) -> None:
        kernels = native.kernels()
        self.pairs = dtype == torch.bfloat16 and kernels.has_bfloat16() and fits_pairs(stem, blocks)
        super().__init__(model, torch.bfloat16 if self.pairs else torch.float32)
        self.program = Planner(1 + self.pairs).plan(stem, blocks)
        self.network = kernels.network.default
        self.head = Head(model.head, stem, blocks)
        # A call takes a buffer for itself, so there are as many as calls have ever overlapped.
        self.spare: deque[Tensor] = deque()

    def run(self, x: Tensor) -> Tensor:
        x = x.detach().float().contiguous()
        out, classifier = self.head.new_output(x), self.head.classifier
        try:
            buffer = self.spare.pop()
        except IndexError:
            buffer = x.new_empty(0)
        while room := self.network(x, self.program, self.pairs, *classifier, buffer, out):
            buffer = x.new_zeros(room)
        self.spare.append(buffer)
        return self.head.finish(out)
