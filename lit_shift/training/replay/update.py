"""An optimizer's step in a form that a graph can hold."""

import copy
import inspect
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from lit_shift._torch_private import foreach_add_
from lit_shift.training.muon import GroupedMuon

_FUSED = {"fused": True, "foreach": False}
# The settings with which each kind reads its rate and its count of steps on the device.
CAPTURABLE: dict[type[Optimizer], dict[str, Any]] = {
    SGD: _FUSED,
    Adam: {**_FUSED, "capturable": True},
    AdamW: {**_FUSED, "capturable": True},
    GroupedMuon: {},
}


def _counting(optimizer: Optimizer) -> list[Tensor]:
    return [p for p, state in optimizer.state.items() if p.requires_grad and "step" in state]


def has_one_rate(optimizer: Optimizer) -> bool:
    return len({group["lr"] for group in optimizer.param_groups}) == 1


def has_one_count(optimizer: Optimizer) -> bool:
    return len({float(optimizer.state[p]["step"]) for p in _counting(optimizer)}) <= 1


class Update:
    """A twin of the optimizer, which shares its momenta.

    The optimizer itself keeps its rate and counts on the host, so that schedulers, loggers,
    checkpoints and eager steps find it as they would without a graph.
    """

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        counting = _counting(optimizer)
        self.optimizer, self.host_counts = optimizer, [optimizer.state[p]["step"] for p in counting]
        self.rate = torch.zeros((), dtype=torch.float32, device=device)
        self.counts = self.rate.new_zeros(len(counting))
        self.twin, settings = copy.copy(optimizer), CAPTURABLE[type(optimizer)] | {"lr": self.rate}
        self.twin.param_groups = [group | settings for group in optimizer.param_groups]
        self.twin.state = defaultdict(dict, {p: dict(own) for p, own in optimizer.state.items()})
        for parameter, count in zip(counting, self.counts.unbind(), strict=True):
            self.twin.state[parameter]["step"] = count

    def load(self) -> None:
        """Before each step. The numbers are arguments of a launch, so the host does not wait."""
        self.rate.fill_(self.optimizer.param_groups[0]["lr"])
        if self.host_counts:
            self.counts.fill_(float(self.host_counts[0]))

    @torch.no_grad()
    def step(self) -> None:
        """Without torch's hooks, which run around the optimizer's own step."""
        inspect.unwrap(type(self.twin).step)(self.twin)

    def count(self) -> None:
        """After each step."""
        if self.host_counts:
            foreach_add_(self.host_counts, 1)
