"""Trains several methods on the same batches with the same schedule, and times them."""

import argparse
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.common import harness

TURN = 8  # steps
Step = Callable[[Any, Tensor, float], None]  # takes the inputs, the labels and the rate


def parser(
    doc: str | None, methods: Iterable[str], epochs: int, lr: float
) -> argparse.ArgumentParser:
    made = harness.parser(doc)
    made.add_argument("--methods", nargs="*", choices=[*methods], default=[*methods])
    made.add_argument("--epochs", type=int, default=epochs)
    made.add_argument("--lr", type=float, default=lr, help="it falls linearly to zero")
    made.add_argument("--seed", type=int, default=0)
    return made


def stepper(optimizer: torch.optim.Optimizer, loss: Callable[[Any, Tensor], Tensor]) -> Step:
    def step(inputs: Any, labels: Tensor, lr: float) -> None:
        optimizer.param_groups[0]["lr"] = lr
        loss(inputs, labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def shuffled(rows: int, batch: int, epochs: int) -> list[Tensor]:
    return [
        each for _ in range(epochs) for each in torch.randperm(rows).split(batch)[: rows // batch]
    ]


def bfloat16_is_faster(make: Callable[[bool], Step], batch: tuple) -> bool:
    times = harness.race({on: partial(make(on), *batch, 0.0) for on in (False, True)}, 1)
    return times[True] < times[False]


def train(steps: dict[str, Step], batches: Sequence[tuple], args: Any) -> dict[str, Any]:
    """Each method's seconds, by the clock and of the process's threads together."""
    clocks = {"seconds": time.perf_counter, "cpu_seconds": time.process_time}
    results = {name: dict.fromkeys(clocks, 0.0) for name in steps}
    for first in range(0, len(batches), TURN):
        for name, step in steps.items():
            began = {key: clock() for key, clock in clocks.items()}
            for number, batch in enumerate(batches[first : first + TURN], first):
                step(*batch, args.lr * (1 - number / len(batches)))
            for key, clock in clocks.items():
                results[name][key] = round(results[name][key] + clock() - began[key], 3)
    return results


def report(results: dict[str, Any], args: Any, **facts: Any) -> None:
    for name, result in results.items():
        print(name, result)
    options = {key: getattr(args, key) for key in ("epochs", "lr", "seed")}
    harness.save({**facts, **options, "methods": results}, args.out)
