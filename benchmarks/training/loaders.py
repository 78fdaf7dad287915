"""Races the two loaders over a training epoch, with nothing to train.

python -m benchmarks.training.loaders --cifar100 DIR --images DIR --features DIR

A figure is augmented samples a second, with the files in the page cache and the default workers.
"""

from functools import partial
from typing import Any

import torch

from benchmarks.common import harness
from lit_shift.data import CIFAR100DataModule, FeatureDataModule, ImageFolderDataModule

MODULES = {
    "cifar100": CIFAR100DataModule,
    "images": partial(ImageFolderDataModule, batch_size=64),
    "features": FeatureDataModule,
}


def epoch(loader: Any) -> int:
    return sum(len(labels) for _, labels in loader)


def main() -> None:
    parser = harness.parser(__doc__)
    for kind in MODULES:
        parser.add_argument(f"--{kind}", metavar="DIR", help="the original files")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    harness.restart_with_tuned_allocator()
    results = {}
    for kind, module in MODULES.items():
        if not (root := getattr(args, kind)):
            continue
        loaders = {name: module(root, loader=name).train_dataloader() for name in ("torch", "ffcv")}
        (first, labels), (second, same) = (next(iter(loader)) for loader in loaders.values())
        if not (torch.equal(labels, same) and (first - second).abs().max() < 1e-5):
            raise SystemExit(f"the loaders disagree on {kind}")
        count = epoch(loaders["ffcv"])
        times = harness.race(
            {name: partial(epoch, own) for name, own in loaders.items()}, args.rounds
        )
        results[kind] = {
            n: harness.quartiles([count / ms * 1e3 for ms in t]) for n, t in times.items()
        }
        results[kind]["speed_up"] = harness.speed_up(times["torch"], times["ffcv"])
        print(kind, "samples per second:", results[kind])
    harness.save(results, args.out)


if __name__ == "__main__":
    main()
