"""A side's turn in a race: some whole training steps."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

SGD = {"lr": 0.1, "momentum": 0.9}
Batch = tuple[Tensor, Tensor]
Turn = tuple[Callable[[], object], int]  # a call, and the steps that it makes


def turn(
    loss: Callable[..., Tensor], optimizer: torch.optim.Optimizer, data: list[Batch], steps: int
) -> Turn:
    stream = itertools.cycle(data)

    def run() -> None:
        for x, labels in itertools.islice(stream, steps):
            loss(x, labels).backward()
            optimizer.step()
            optimizer.zero_grad()
            x.grad = None

    return run, steps
