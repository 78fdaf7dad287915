"""Collects each epoch's loss, accuracy and speed from the logs of `lit-shift fit`, and plots them.

python -m benchmarks.training.curve runs/version_0 runs/version_1 --out curve.json --plot curve.png

Give a resumed run after the one that it resumed: an epoch that ran twice counts the second time.
The other epochs in `--out` stay, so a run can move between machines without its logs.
"""

import json
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.common import harness

TAGS = ("train/loss", "train/top1", "train/images_per_second", "val/loss", "val/top1", "val/top5")
Epochs = dict[int, dict[str, float]]


def read_epochs(run: Path) -> Epochs:
    """Counted from one."""
    events = EventAccumulator(str(run), size_guidance={"scalars": 0}).Reload()
    logged = events.Tags()["scalars"]
    if "train/loss" not in logged:
        raise SystemExit(f"{run} has no log of a finished epoch")
    epoch_at = {event.step: int(event.value) + 1 for event in events.Scalars("epoch")}
    epochs: Epochs = {}
    for tag in TAGS:
        for event in events.Scalars(tag) if tag in logged else []:
            epochs.setdefault(epoch_at[event.step], {})[tag] = float(f"{event.value:.4g}")
    return epochs


def plot(epochs: Epochs, paper: float | None, path: Path) -> None:
    figure, axes = harness.figure()
    for tag, label in (("train/top1", "training, augmented"), ("val/top1", "test")):
        points = {epoch: 100 * row[tag] for epoch, row in epochs.items() if tag in row}
        axes.plot(list(points), list(points.values()), label=label)
    if paper is not None:
        axes.axhline(paper, color="grey", linestyle="--", label=f"the paper's result, {paper:g}%")
    axes.set(xlabel="epoch", ylabel="top-1, %")
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("runs", type=Path, nargs="+", help="folders such as runs/version_0")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--paper", type=float, help="its top-1 in percent, drawn as a line")
    args = parser.parse_args()
    stored = json.loads(args.out.read_text())["epochs"] if args.out and args.out.exists() else {}
    epochs = {int(epoch): row for epoch, row in stored.items()}
    for run in args.runs:
        epochs |= read_epochs(run)
    epochs = dict(sorted(epochs.items()))
    print(f"Epoch {max(epochs)}: {epochs[max(epochs)]}")
    harness.write({"epochs": epochs}, args.out)
    if args.plot:
        plot(epochs, args.paper, args.plot)


if __name__ == "__main__":
    main()
