"""Trains on the kernels and on plain PyTorch, and reports how far apart each step leaves them.

python -m benchmarks.training.agreement CIFAR100_ROOT

Both sides take every step from the same state, as does a float64 run that shows what rounding is.
"""

import copy
import itertools
import os
import statistics
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F

from benchmarks.common import harness
from lit_shift.data import CIFAR100DataModule

SIDES = {
    "native": ("native", torch.float32),
    "reference": ("reference", torch.float32),
    "float64": ("reference", torch.float64),
}
PAIRS = [("native", "reference"), ("native", "float64"), ("reference", "float64")]


def compare(name: str, data: CIFAR100DataModule, steps: int) -> dict[str, Any]:
    torch.manual_seed(0)
    models = {side: timm.create_model(name).to(dtype) for side, (_, dtype) in SIDES.items()}
    optimizers = {
        side: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
        for side, model in models.items()
    }
    gaps: dict[str, list[float]] = {}
    for images, labels in itertools.islice(data.train_dataloader(), steps):
        start = copy.deepcopy((models["native"].state_dict(), optimizers["native"].state_dict()))
        results = {}
        for side, (backend, dtype) in SIDES.items():
            os.environ["LIT_SHIFT_BACKEND"] = backend
            models[side].load_state_dict(start[0])
            optimizers[side].load_state_dict(copy.deepcopy(start[1]))
            optimizers[side].zero_grad()
            loss = F.cross_entropy(models[side](images.to(dtype)), labels)
            loss.backward()
            optimizers[side].step()
            weights = torch.cat([t.flatten().double() for t in models[side].state_dict().values()])
            results[side] = {"loss": loss.detach().double(), "weights": weights}
        for (a, b), quantity in itertools.product(PAIRS, ("loss", "weights")):
            gap = (results[a][quantity] - results[b][quantity]).abs().max().item()
            gaps.setdefault(f"{quantity}, {a} against {b}", []).append(gap)
    rows = {key: {"median": statistics.median(v), "largest": max(v)} for key, v in gaps.items()}
    print(f"\n{name}: largest absolute difference after a step; median and worst of {steps} steps")
    for key, row in sorted(rows.items()):
        print(f"  {key:40} {row['median']:9.1e} {row['largest']:9.1e}")
    return rows


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--models", nargs="+", default=["addressnet_20", "enhanced_addressnet_20"])
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    harness.restart_with_tuned_allocator()
    data = CIFAR100DataModule(args.root, args.batch)
    models = {name: compare(name, data, args.steps) for name in args.models}
    harness.save({"batch": args.batch, "steps": args.steps, "models": models}, args.out)


if __name__ == "__main__":
    main()
