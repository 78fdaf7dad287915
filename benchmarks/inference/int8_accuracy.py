"""What int8 costs the shipped weights on CIFAR-100's test set, calibrated on training images.

python -m benchmarks.inference.int8_accuracy CIFAR100_ROOT
"""

from pathlib import Path
from typing import Any

import timm
import torch

from benchmarks.common import harness
from lit_shift import optimize_for_inference
from lit_shift.data import CIFAR100DataModule


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--images", type=int, nargs="+", default=[32, 512], help="for calibration")
    parser.add_argument("--seeds", type=int, default=3, help="draws of those images")
    parser.add_argument("--model", default="addressnet_20")
    args = parser.parse_args()
    data = CIFAR100DataModule(args.root, loader="torch")
    train, test, normalise = data.load("train"), data.load("val"), data.preprocessing().crop()
    model, images = timm.create_model(args.model, pretrained=True), normalise(test.images)

    def scores(classes: torch.Tensor) -> dict[str, float]:
        same = {"top1": classes == test.labels, "same_class": classes == in_float32}
        return {name: round(each.double().mean().item() * 100, 2) for name, each in same.items()}

    in_float32 = optimize_for_inference(model)(images).argmax(1)
    results: dict[str, Any] = {"float32": scores(in_float32), "int8": []}
    print("float32", results["float32"])
    for count in args.images:
        for seed in range(args.seeds):
            torch.manual_seed(seed)
            drawn = normalise(train.images[torch.randperm(len(train.images))[:count]])
            fast = optimize_for_inference(model, dtype=torch.int8, calibration=drawn)
            if fast.dtype != torch.int8:
                raise SystemExit("int8 needs the CPU kernels; see `lit-shift doctor`")
            results["int8"].append(
                {"images": count, "seed": seed, **scores(fast(images).argmax(1))}
            )
            print("int8", results["int8"][-1])
    harness.save({"model": args.model, **results}, args.out)


if __name__ == "__main__":
    main()
