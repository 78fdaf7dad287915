"""Fine-tunes an AddressNet and two ImageNet networks on photos: accuracy, time, size and latency.

python -m benchmarks.training.finetune PHOTOS

PHOTOS has train/ and val/. Each run is a whole `lit-shift fit` command, and its last epoch counts.
The peers' weights are downloaded, and their epochs are what two cores do in five or six minutes.

Latency is at batch 1, in each network's fastest runtime.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import harness, runtimes
from lit_shift import optimize_for_inference
from lit_shift.data import folders
from lit_shift.inference import Predictor
from lit_shift.native.build import cache_root
from lit_shift.storage import checkpoint as checkpoints

PEER = ["--config=finetune/folders", "--data.image_size=144", "--data.crop_size=128"]
PEER += ["--data.crop_scale=[0.3,1]"]
# timm starts this network's classifier the larger, the fewer outputs it has. So it gets spare ones.
MOBILENET = ["--model.name=mobilenetv4_conv_small.e2400_r224_in1k", "--model.num_classes=100"]
RUNS = {
    "addressnet_20": ["--config=finetune/addressnet"],
    "ResNet-18": [*PEER, "--trainer.max_epochs=3"],
    "MobileNetV4-Conv-S": [*PEER, *MOBILENET, "--model.lr=5e-4", "--trainer.max_epochs=8"],
}


def fit(options: list[str], photos: Path, seed: int, work: Path) -> tuple[dict[str, Any], Path]:
    """The photos are prepared anew for each run, and the kernels are built already."""
    command = [sys.executable, "-m", "lit_shift", "fit", *options, f"--seed_everything={seed}"]
    command += [f"--data.root={photos}", f"--trainer.default_root_dir={work}"]
    for library in cache_root().glob("*.so"):
        (work / library.name).symlink_to(library)
    own_cache = {**os.environ, "LIT_SHIFT_CACHE": str(work)}
    start = time.perf_counter()
    subprocess.run([*command, "--trainer.enable_progress_bar=false"], check=True, env=own_cache)
    seconds, last = time.perf_counter() - start, work / "version_0/checkpoints/last.ckpt"
    files = [*folders.image_files(photos / "val")]
    answers = Predictor(last)(files, top=1)
    hits = [top[0].name == file.parent.name for top, file in zip(answers, files, strict=True)]
    return {"seed": seed, "top1": round(statistics.mean(hits), 4), "seconds": round(seconds)}, last


def served(label: str, path: Path) -> tuple[dict[str, Any], dict[str, runtimes.Side]]:
    """The trained model's size, and the model in each runtime."""
    checkpoint = checkpoints.read(os.fspath(path))
    model = checkpoints.model_of(checkpoint).requires_grad_(False)
    x = torch.randn(1, *checkpoints.preprocessing_of(checkpoint).shape())
    sides = runtimes.runtimes(model, x, bfloat16=torch.cpu._is_avx512_bf16_supported())
    if label == "addressnet_20":
        sides["lit_shift"] = partial(optimize_for_inference(model), x)
    runtimes.errors(sides, runtimes.eager(model, x)())
    size = sum(value.nbytes for value in model.state_dict().values())
    facts = {"pixels": x.size(-1), "megabytes": round(size / 1e6, 2)}
    return facts, {f"{label}: {name}": side for name, side in sides.items()}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer-seeds", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    harness.hardware()  # builds the kernels
    rows: dict[str, Any] = {}
    sides: dict[str, runtimes.Side] = {}
    for label, options in RUNS.items():
        runs = []
        for seed in range(args.seeds if label == "addressnet_20" else args.peer_seeds):
            with tempfile.TemporaryDirectory() as work:
                result, last = fit(options, args.photos, seed, Path(work))
                runs.append(result)
                print(label, result)
                if seed == 0:
                    facts, own = served(label, last)
                    sides |= own
        mean = round(statistics.mean(run["top1"] for run in runs), 4)
        rows[label] = {"options": options, "top1": mean, "runs": runs, **facts}
        harness.write({"models": rows}, args.out)
    times = runtimes.bursts(sides, args.rounds)
    for label, row in rows.items():
        best = runtimes.fastest(times, lambda side, own=label: side.startswith(own))
        row |= {"runtime": best.partition(": ")[2], "ms": harness.quartiles(times[best])}
        print(label, row)
    harness.save({"rounds": args.rounds, "models": rows}, args.out)


if __name__ == "__main__":
    main()
