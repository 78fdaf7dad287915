"""Trains one model with each kind of softmax, and follows its quality over time.

python -m benchmarks.head.accuracy words|purchases|features PATH
python -m benchmarks.head.accuracy mixed|changing --epochs 1

benchmarks/head/tasks.py says what PATH holds. The methods start from the same weights, see the same
batches, and take turns, a few steps each. Testing is exact and is not timed. Those that multiply
dense matrices do so in the faster of float32 and bfloat16.
"""

import argparse
import copy
import math
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.common import harness
from benchmarks.head import tasks
from lit_shift import HashedAdamW, HashedSGD, WTAHashHead

TURN, POINTS, CURVE_ROWS = 16, 8, 5000
TASKS = {"words": tasks.words, "purchases": tasks.purchases, "features": tasks.features}
TASKS |= {"mixed": lambda _: tasks.synthetic(False), "changing": lambda _: tasks.synthetic(True)}
HEADS = {"head": {}, "head, num_sampled=0": {"num_sampled": 0}, "votes": {"scoring": "votes"}}


class Learner(NamedTuple):
    body: nn.Module
    layer: nn.Linear
    loss: Callable[[Tensor, Tensor], Tensor]
    optimizer: torch.optim.Optimizer


def dense_loss(layer: nn.Linear, bfloat16: bool, x: Tensor, labels: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=bfloat16):
        return F.cross_entropy(layer(x), labels)


class SharedNegatives(NamedTuple):
    """A sampled softmax. The batch shares its negatives, which carry the log Q correction."""

    layer: nn.Linear
    proposal: Tensor
    negatives: int
    bfloat16: bool
    sparse: bool

    def __call__(self, x: Tensor, labels: Tensor) -> Tensor:
        draws = self.proposal.multinomial(self.negatives, replacement=True)
        drawn, repeats = draws.unique(return_counts=True)
        rows = F.embedding(torch.cat([labels, drawn]), self.layer.weight, sparse=self.sparse)
        own_rows, other_rows = rows.split([len(labels), len(drawn)])
        own = (own_rows * x).sum(1) + self.layer.bias[labels]
        log_q = (self.negatives * self.proposal[drawn] / repeats).log()
        with torch.autocast("cpu", enabled=self.bfloat16):
            others = F.linear(x, other_rows, self.layer.bias[drawn] - log_q)
        others = others.masked_fill(drawn == labels[:, None], -math.inf)
        return -torch.column_stack([own, others]).log_softmax(1)[:, 0].mean()


def learner(method: str, task: tasks.Task, start: nn.Sequential, bfloat16: bool) -> Learner:
    body, layer = model = copy.deepcopy(start)
    adam, options = task.optimizer == "adamw", task.options
    plain = partial(torch.optim.AdamW if adam else torch.optim.SGD, model.parameters())
    if method == "dense":
        loss = partial(dense_loss, layer, bfloat16)
        return Learner(body, layer, loss, plain(**options, fused=True))
    if method.endswith("negatives"):
        counts = (task.train[1].bincount(minlength=task.classes) + 1) ** 0.75
        negatives = int(method.split()[0])
        loss = SharedNegatives(layer, counts / counts.sum(), negatives, bfloat16, not adam)
        if adam:
            return Learner(body, layer, loss, plain(**options, fused=True))
        # Momentum would visit every row. Without it, this rate moves a row as far.
        return Learner(body, layer, loss, plain(lr=options["lr"] / (1 - options["momentum"])))
    head = model[1] = WTAHashHead.from_linear(layer, **HEADS.get(method, {}))
    if method == "head, torch's optimizer":
        return Learner(body, head, head.loss, plain(**options, fused=True))
    return Learner(body, head, head.loss, (HashedAdamW if adam else HashedSGD)(model, **options))


def bfloat16_is_faster(task: tasks.Task, layer: nn.Linear) -> bool:
    x, labels = torch.randn(task.batch, task.width), task.train[1][: task.batch]
    layer = copy.deepcopy(layer)
    steps = {on: lambda on=on: dense_loss(layer, on, x, labels).backward() for on in (False, True)}
    times = harness.race(steps, 3)
    return min(times[True]) < min(times[False])


def train(task: tasks.Task, learners: dict[str, Learner], epochs: int) -> dict[str, Any]:
    (x, labels), steps = task.train, len(task.train[0]) // task.batch
    arrange = torch.arange if task.in_order else torch.randperm
    order = [rows for _ in range(epochs) for rows in arrange(len(x)).split(task.batch)[:steps]]
    shown = torch.randperm(len(task.test[0]))[:CURVE_ROWS]
    results: dict[str, Any] = {method: {"seconds": 0.0, "curve": []} for method in learners}
    turns = range(0, len(order), TURN)
    for number, first in enumerate(turns, 1):
        for method, (body, layer, loss, optimizer) in learners.items():
            result, began = results[method], harness.clock()
            for step, rows in enumerate(order[first : first + TURN], first):
                optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * (1 - step / len(order))
                loss(body(x[rows]), labels[rows]).backward()
                optimizer.step()
                optimizer.zero_grad()
            result["seconds"] = round(result["seconds"] + harness.clock() - began, 2)
            if number == len(turns):
                result |= tasks.evaluate(body, layer, task.test)
            if number * POINTS // len(turns) > (number - 1) * POINTS // len(turns):
                some = tasks.evaluate(body, layer, (task.test[0][shown], task.test[1][shown]))
                result["curve"].append((result["seconds"], some[task.metric]))
    return results


def run(args: argparse.Namespace, seed: int) -> dict[str, Any]:
    torch.manual_seed(seed)
    task = tasks.narrowed(TASKS[args.task](args.path), args.width)
    torch.manual_seed(seed)
    start = nn.Sequential(task.body(), nn.Linear(task.width, task.classes))
    bfloat16 = bfloat16_is_faster(task, start[1])
    names = [*args.methods, *(f"{count} shared negatives" for count in args.negatives)]
    learners = {name: learner(name, task, start, bfloat16) for name in names}
    results = train(task, learners, args.epochs)
    return {"seed": seed, "classes": task.classes, "bfloat16": bfloat16, "methods": results}


def means(runs: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    def mean(method: str, key: str) -> float:
        return float(f"{statistics.mean(run['methods'][method][key] for run in runs):.5g}")

    return {
        method: {key: mean(method, key) for key in result if key != "curve"}
        for method, result in runs[0]["methods"].items()
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("path", type=Path, nargs="?")
    methods = ["dense", "head", "head, torch's optimizer", "head, num_sampled=0"]
    parser.add_argument("--methods", nargs="*", choices=[*methods, "votes"], default=methods)
    parser.add_argument("--negatives", nargs="*", type=int, default=[256, 1024, 4096])
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--width", type=int, help="of the features; by default, all")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    args = parser.parse_args()
    harness.restart_with_tuned_allocator()
    runs = [run(args, seed) for seed in args.seeds]
    for method, result in means(runs).items():
        print(method, result)
    harness.save({"epochs": args.epochs, "methods": means(runs), "runs": runs}, args.out)


if __name__ == "__main__":
    main()
