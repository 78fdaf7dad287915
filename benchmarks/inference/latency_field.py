"""Puts our ImageNet networks beside other small ones, each in its fastest runtime, at batch 1.

python -m benchmarks.inference.latency_field --plot field.png

The accuracies are published ones, from very different training recipes: the paper's for our
networks, torchvision's and timm's for their weights, and FasterNet's as its authors are widely
quoted. The times in bfloat16 mean something only on a processor that has it.
"""

import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchvision

from benchmarks.common import harness, runtimes
from lit_shift import optimize_for_inference

# Label: (the model, its published ImageNet top-1 at 224 pixels).
OURS = {
    "Enhanced AddressNet-A": ("enhanced_addressnet_a", 67.0),
    "Enhanced AddressNet-B": ("enhanced_addressnet_b", 59.7),
    "Address-MobileNet-224": ("address_mobilenet_025", 46.0),
}
OTHERS = {
    "ShuffleNetV2 1.0": (torchvision.models.shufflenet_v2_x1_0, 69.4),
    "MobileNetV1": ("mobilenetv1_100", 75.4),
    "MobileNetV4-Conv-S": ("mobilenetv4_conv_small", 73.8),
    "FasterNet-T0": ("fasternet_t0", 71.9),
    "SqueezeNet 1.1": (torchvision.models.squeezenet1_1, 58.2),
    "ResNet-18": (torchvision.models.resnet18, 69.8),
}
TYPES = ("float32", "bfloat16")


def sides_of(label: str, source: Any) -> dict[str, runtimes.Side]:
    model, x = runtimes.realistic(source() if callable(source) else source)
    if label in OURS:
        halves = optimize_for_inference(model, dtype=torch.bfloat16)
        sides = {"lit_shift": partial(optimize_for_inference(model), x)}
        sides["lit_shift, bfloat16"] = partial(halves, x)
    else:
        last = copy.deepcopy(model).to(memory_format=torch.channels_last)
        sides = {**runtimes.runtimes(model, x, bfloat16=True), "PyTorch": runtimes.eager(last, x)}
    runtimes.errors(sides, runtimes.eager(model, x)())
    return {f"{label}: {name}": run for name, run in sides.items()}


def plot(rows: dict[str, Any], path: Path) -> None:
    figure, axes = harness.figure()
    for label, row in rows.items():
        colour, top1 = "C1" if label in OURS else "C0", row["published_top1"]
        slow, fast = (row[kind]["ms"][1] for kind in TYPES)
        axes.plot([fast, slow], [top1] * 2, color=colour, linewidth=0.6)
        axes.plot(slow, top1, "o", color=colour)
        axes.plot(fast, top1, "o", color=colour, markerfacecolor="white")
        below = label in ("ShuffleNetV2 1.0", "Enhanced AddressNet-A", "SqueezeNet 1.1")
        place = {"xytext": (5, -9 if below else 2), "textcoords": "offset points"}
        axes.annotate(label, (slow, top1), fontsize=8, **place)
    axes.set(xscale="log", ylabel="published ImageNet top-1, %", xmargin=0.15)
    axes.set(xlabel="measured ms at batch 1 (filled: float32; hollow: bfloat16)")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    harness.restart_with_tuned_allocator()
    torch.set_num_threads(args.threads)
    models, sides, rows = OURS | OTHERS, {}, {}
    for label, (source, _) in models.items():
        sides |= sides_of(label, source)
    times = runtimes.bursts(sides, args.rounds)
    for label, (_, top1) in models.items():
        own = {k.split(": ")[1]: v for k, v in times.items() if k.startswith(f"{label}: ")}
        rows[label] = {"published_top1": top1}
        for kind in TYPES:
            best = runtimes.fastest(own, lambda s, k=kind: ("bfloat16" in s) == (k == "bfloat16"))
            rows[label][kind] = {"runtime": best, "ms": harness.quartiles(own[best])}
        print(label, rows[label])
    if args.plot:
        plot(rows, args.plot)
    harness.save({"rounds": args.rounds, "models": rows}, args.out)


if __name__ == "__main__":
    main()
