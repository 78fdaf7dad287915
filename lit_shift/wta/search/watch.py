"""Notices that a weight has changed, without reading all of it."""

from typing import Any

import torch
from torch import Tensor, nn

from lit_shift.functional.checks import version_of

SLICE_ROWS = 256


class WatchedParameter(nn.Parameter):
    """Turns back into a plain parameter at any use of `.data`, whose writes bump no version."""

    @property
    def data(self) -> Tensor:
        self.__class__ = nn.Parameter  # type: ignore[assignment]
        return self.data

    @data.setter
    def data(self, new: Tensor) -> None:
        self.__class__ = nn.Parameter  # type: ignore[assignment]
        self.data = new

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(nn.Parameter(self.detach(), self.requires_grad))


def can_watch(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter or isinstance(weight, WatchedParameter)


def stamp_of(weight: Tensor, steps: int) -> tuple[Any, ...]:
    """What changes with an ordinary write. A fused optimizer bumps no version, hence `steps`."""
    return weight.data_ptr(), weight.shape, weight.dtype, version_of(weight), steps


class Watch:
    """For writes that the stamp misses. Each call also sums a column of another slice of the rows.

    So a write that goes round torch shows at once if it is to all rows, and otherwise after a turn.
    """

    def __init__(self, weight: Tensor) -> None:
        if type(weight) is nn.Parameter and weight.is_cpu:
            # A class of its own for each spell, so that a later one cannot be taken for this.
            weight.__class__ = type("Parameter", (WatchedParameter,), {})
        self.kind, self.calls = type(weight), 0
        rows, count = weight.detach().flatten(1), -(-len(weight) // SLICE_ROWS)
        self.slices = [rows[first::count, first % rows.size(1)] for first in range(count)]
        self.sums = torch.stack([each.sum(dtype=torch.float32) for each in self.slices]).tolist()

    def is_intact(self, weight: Tensor) -> bool:
        self.calls = at = (self.calls + 1) % len(self.slices)
        found = self.slices[at].sum(dtype=torch.float32).item()
        return type(weight) is self.kind and found == self.sums[at]
