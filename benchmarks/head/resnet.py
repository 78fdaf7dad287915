"""Searches ResNet-50's own classifier by the paper's votes, over hashes and active classes.

python -m benchmarks.head.resnet FOLDER

FOLDER holds photos, at any depth, whose names end in their ImageNet class index: `..._207.JPEG`.
"""

import itertools
import statistics
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image
from torch import Tensor, nn

from benchmarks.common import harness
from lit_shift import WTAHashHead

HASHES, ACTIVE, SEEDS = (64, 128, 256, 512, 1024), (4, 8, 16, 32, 64), range(5)


def features(folder: Path) -> tuple[nn.Linear, Tensor, Tensor]:
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths = sorted(folder.rglob("*.JPEG"))
    rows = []
    for first in range(0, len(paths), 10):
        images = torch.stack([transform(Image.open(p).convert("RGB")) for p in paths[first:][:10]])
        maps = model.forward_features(images.contiguous(memory_format=torch.channels_last))
        rows.append(model.forward_head(maps, pre_logits=True))
    return model.fc, torch.cat(rows), torch.tensor([int(p.stem.split("_")[-1]) for p in paths])


def measure(layer: nn.Linear, x: Tensor, labels: Tensor, **settings: Any) -> dict[str, Any]:
    heads = [
        WTAHashHead.from_linear(layer, seed=seed, scoring="votes", **settings) for seed in SEEDS
    ]
    found = torch.cat([head.topk(x, 1)[1] for head in heads], 1)
    best = layer(x).argmax(1)
    runners = {"dense": lambda: layer(x).topk(1), "hashed": lambda: heads[0].topk(x, 1)}
    times = harness.race(runners, 7)
    kept = (found == labels[:, None]).double().mean() / (best == labels).double().mean()
    return {
        **{key: heads[0].settings[key] for key in ("num_hashes", "num_active")},
        "accuracy_kept": round(100 * kept.item(), 2),
        "agreement": round(100 * (found == best[:, None]).double().mean().item(), 2),
        "time_share": round(1 / statistics.median(harness.speed_up(*times.values())), 3),
    }


def plot(grid: list[dict[str, Any]], path: Path) -> None:
    figure, panels = harness.figure(1, 2)
    quantities = {"accuracy_kept": "dense accuracy kept, %", "time_share": "time, dense = 1"}
    for axes, (key, label) in zip(panels, quantities.items(), strict=True):
        for active in ACTIVE:
            cells = [cell[key] for cell in grid if cell["num_active"] == active]
            axes.plot(HASHES, cells, marker=".", label=f"{active} active")
        axes.set_xscale("log", base=2)
        axes.set(xlabel="hashes", ylabel=label)
    panels[0].legend()
    figure.savefig(path)


@torch.no_grad()
def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    harness.restart_with_tuned_allocator()
    layer, x, labels = features(args.folder)
    dense = round(100 * (layer(x).argmax(1) == labels).double().mean().item(), 2)
    print(f"{len(x)} photos, dense top-1 {dense}%")
    grid = []
    for hashes, active in itertools.product(HASHES, ACTIVE):
        grid.append(measure(layer, x, labels, num_hashes=hashes, num_active=active))
        print(grid[-1])
    harness.save({"photos": len(x), "dense_top1": dense, "grid": grid}, args.out)
    if args.plot:
        plot(grid, args.plot)


if __name__ == "__main__":
    main()
