"""`lit-shift fit` on CIFAR-100, on one GPU.

python -m benchmarks.gpu.fit rate
python -m benchmarks.gpu.fit paper --data CIFAR100_ROOT --runs runs/paper

`rate` sets its images per second beside those of the bare step, replayed as a CUDA graph on one
batch. fit's time is of whole epochs, with their logs and checkpoints and without validation. Unless
`--data` is given, the pixels are random.

`paper` trains the six AddressNets of the paper's Table 6 on its schedule, side by side. If it is
stopped, the same command goes on. The weights stay in `--runs`.

With `--device cpu` it is a rehearsal: a few steps, without a graph.
"""

import itertools
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.common import devices, harness
from benchmarks.common.turns import SGD, turn

MODEL, BATCH, TARGET = "addressnet_20", 128, 0.85
# The images of each split, and the epochs of `rate`.
SIZES = {"cuda": (50_000, 10_000, 12), "cpu": (2 * BATCH, 10, 3)}
PAPER = {  # top-1, in percent
    "addressnet_20": 68.68,
    "addressnet_32": 71.96,
    "addressnet_44": 73.31,
    "enhanced_addressnet_20": 69.45,
    "enhanced_addressnet_32": 73.55,
    "enhanced_addressnet_44": 74.6,
}


def random_archive(folder: Path, device: str) -> Path:
    """In the official binary format: two labels and then the pixels."""
    folder.mkdir()
    (folder / "fine_label_names.txt").write_text("\n".join(f"class_{n:02}" for n in range(100)))
    for seed, split in enumerate(("train", "test")):
        shape = SIZES[device][seed], 2 + 3 * 32 * 32
        records = np.random.default_rng(seed).integers(0, 256, shape, np.uint8)
        records[:, :2] %= 100
        records.tofile(folder / f"{split}.bin")
    return folder


def fit_command(model: str, data: Path, runs: Path, device: str) -> list[str]:
    half = "bf16" if devices.half_type(device) == torch.bfloat16 else "16"
    precision = f"{half}-mixed" if device == "cuda" else "32-true"
    trainer = {"accelerator": device, "devices": 1, "precision": precision}
    trainer |= {"default_root_dir": runs, "enable_progress_bar": False}
    command = [sys.executable, "-m", "lit_shift", "fit", f"--config=cifar100/{model}"]
    return [*command, f"--data.root={data}", *(f"--trainer.{k}={v}" for k, v in trainer.items())]


def logged(runs: Path, tag: str) -> list[Any]:
    """The events of a run and of those that resumed it, in the order of their writing."""
    logs = [EventAccumulator(str(run), {"scalars": 0}).Reload() for run in runs.glob("version_*")]
    events = [e for log in logs if tag in log.Tags()["scalars"] for e in log.Scalars(tag)]
    return sorted(events, key=lambda event: event.wall_time)


def bare_step_ms(device: str, rounds: int) -> dict[str, list[float]]:
    model = timm.create_model(MODEL, device=device)
    batch = (
        torch.randn(BATCH, 3, 32, 32, device=device),
        torch.randint(100, (BATCH,), device=device),
    )

    @torch.autocast(device, devices.half_type(device), device == "cuda", cache_enabled=False)
    def loss(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(model(images), labels)

    optimizer = torch.optim.SGD(model.parameters(), **SGD, weight_decay=5e-4, fused=True)
    return devices.contest({"native": turn(loss, optimizer, [batch], 1)}, device, rounds)["ms"]


def rate(data: Path, runs: Path, device: str, rounds: int) -> dict[str, Any]:
    images, _, epochs = SIZES[device]
    options = [f"--trainer.max_epochs={epochs}", "--trainer.limit_val_batches=0"]
    options += ["--data.loader=torch"]  # which prepares no copy; either keeps the images on the GPU
    options += [f"--trainer.limit_train_batches={images // BATCH}"] * (device == "cpu")
    subprocess.run([*fit_command(MODEL, data, runs, device), *options], check=True)
    ends = [event.wall_time for event in logged(runs, "train/loss")]
    rates = [images / (later - earlier) for earlier, later in itertools.pairwise(ends)]
    bare_ms = bare_step_ms(device, rounds)
    bare = BATCH * 1e3 / min(ms[1] for ms in bare_ms.values())
    share = statistics.median(rates) / bare
    print(f"fit has {share:.0%} of the bare step's {bare:.0f} images/s; the target is {TARGET:.0%}")
    return {
        "fit_images_per_second": harness.quartiles(rates),
        "bare_images_per_second": round(bare),
        "bare_step_ms": bare_ms,
        "share": round(share, 3),
        "target": TARGET,
    }


def paper(data: Path, runs: Path, device: str, models: list[str]) -> dict[str, Any]:
    options = ["--ckpt_path=last"]
    if device == "cpu":
        options += ["--trainer.max_epochs=1", "--trainer.limit_train_batches=1"]
        options += ["--trainer.limit_val_batches=1"]
    fits = [subprocess.Popen([*fit_command(m, data, runs / m, device), *options]) for m in models]
    if failed := [model for model, fit in zip(models, fits, strict=True) if fit.wait()]:
        raise SystemExit(f"fit failed for {', '.join(failed)}")
    results = {}
    for model in models:
        last = logged(runs / model, "val/top1")[-1]
        weights = max(
            (runs / model).glob("*/checkpoints/last.ckpt"), key=lambda p: p.stat().st_mtime
        )
        top1 = round(100 * last.value, 2)
        results[model] = {"top1": top1, "paper": PAPER[model], "steps": last.step + 1}
        results[model] |= {"checkpoint": str(weights)}
        print(f"{model}: {top1}%; the target is within 0.5 points of {PAPER[model]}%")
    return results


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("part", choices=["rate", "paper"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--data", type=Path, help="as for CIFAR100DataModule")
    parser.add_argument("--runs", type=Path, default=Path("runs/paper"))
    parser.add_argument("--models", nargs="+", choices=list(PAPER), default=list(PAPER))
    parser.add_argument("--rounds", type=int, default=50)
    args = parser.parse_args()
    if args.part == "paper" and not args.data:
        parser.error("paper needs --data")
    with tempfile.TemporaryDirectory() as folder:
        if args.part == "paper":
            results = paper(args.data, args.runs, args.device, args.models)
        else:
            data = args.data or random_archive(Path(folder, "data"), args.device)
            results = rate(data, Path(folder, "runs"), args.device, args.rounds)
    devices.write(results, args.device, args.out)


if __name__ == "__main__":
    main()
