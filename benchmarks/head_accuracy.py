"""Trains one softmax layer on fixed features, densely and hashed, and follows accuracy over time.

python -m benchmarks.head_accuracy FOLDER

FOLDER has train_features.npy, train_labels.npy, test_features.npy and test_labels.npy. The methods
take turns, a few steps each, and see the same batches. Testing is dense and is not timed.
"""

import copy
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import harness
from lit_shift import HashedSGD, WTAHashHead

BATCH, TURN, POINTS, CURVE_ROWS = 256, 16, 8, 2000


class RandomHead(WTAHashHead):
    """The control: as many classes as the hash takes, drawn uniformly."""

    def _select(self, x: Tensor, count: int, forced: Tensor) -> Tensor:
        keys = torch.rand(len(x), self.num_classes).scatter_(1, forced, 2.0)
        return keys.topk(count).indices.sort().values


def load(folder: Path) -> list[tuple[Tensor, Tensor]]:
    """Centred, and scaled to a mean norm of 8."""
    splits = [
        [torch.from_numpy(np.load(folder / f"{s}_{part}.npy")) for part in ("features", "labels")]
        for s in ("train", "test")
    ]
    splits = [(x.float(), labels.long()) for x, labels in splits]
    mean = splits[0][0].mean(0)
    for x, _ in splits:
        x -= mean
    scale = 8 / splits[0][0].norm(dim=1).mean()
    return [(x.mul_(scale), labels) for x, labels in splits]


@torch.no_grad()
def accuracy(layer: nn.Linear, x: Tensor, labels: Tensor) -> float:
    found = torch.cat(
        [F.linear(rows, layer.weight, layer.bias).argmax(1) for rows in x.split(2048)]
    )
    return round((found == labels).double().mean().item() * 100, 2)


def learner(method: str, layer: nn.Linear, lr: float) -> tuple[nn.Linear, Any, Any]:
    layer = copy.deepcopy(layer)
    if method == "dense":
        optimizer = torch.optim.SGD(layer.parameters(), lr, 0.9, fused=True)
        return layer, lambda x, labels: F.cross_entropy(layer(x), labels), optimizer
    kind = RandomHead if method == "random" else WTAHashHead
    head = kind.from_linear(layer, scoring="votes" if method == "votes" else "lookup")
    return head, head.loss, HashedSGD(head, lr, 0.9)


def plot(results: dict[str, Any], path: Path) -> None:
    figure, axes = harness.figure()
    for method, result in results.items():
        axes.plot(*zip(*result["curve"], strict=True), marker=".", label=method)
    axes.set(xscale="log", xlabel="training time, seconds", ylabel="top-1, %")
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("folder", type=Path)
    methods = ["dense", "lookup", "votes", "random"]
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--lr", type=float, default=3.2, help="falls linearly to zero")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    harness.restart_with_tuned_allocator()
    torch.manual_seed(0)
    (x, labels), (test_x, test_labels) = load(args.folder)
    shown = torch.randperm(len(test_x))[:CURVE_ROWS]
    order = [rows for _ in range(args.epochs) for rows in torch.randperm(len(x)).split(BATCH)]
    start = nn.Linear(x.size(1), int(labels.max()) + 1)
    learners = {method: learner(method, start, args.lr) for method in args.methods}
    results: dict[str, Any] = {method: {"seconds": 0.0, "curve": []} for method in learners}
    turns = range(0, len(order), TURN)
    for number, first in enumerate(turns, 1):
        for method, (layer, loss, optimizer) in learners.items():
            result, began = results[method], time.perf_counter()
            for step, rows in enumerate(order[first : first + TURN], first):
                optimizer.param_groups[0]["lr"] = args.lr * (1 - step / len(order))
                loss(x[rows], labels[rows]).backward()
                optimizer.step()
                optimizer.zero_grad()
            result["seconds"] = round(result["seconds"] + time.perf_counter() - began, 2)
            if number * POINTS // len(turns) > (number - 1) * POINTS // len(turns):
                top1 = accuracy(layer, test_x[shown], test_labels[shown])
                result["curve"].append((result["seconds"], top1))
    for method, (layer, _, _) in learners.items():
        results[method]["top1"] = accuracy(layer, test_x, test_labels)
        print(method, results[method])
    harness.save({"epochs": args.epochs, "lr": args.lr, "methods": results}, args.out)
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
