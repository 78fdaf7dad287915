"""The README's picture: the three headline races, from their files in results/."""

import json

from matplotlib.figure import Figure

from benchmarks import tables

PATH = tables.ROOT / "docs/plots/headline.png"
OURS, THEIRS = "#1f6fd0", "#a9afb8"


def panels() -> dict[str, dict[str, float]]:
    """Each panel's title, and its bars' milliseconds."""
    head, step, latency = map(tables.load, ("head_step", "train_step", "latency"))
    case = head["cases"]["adamw_200000"]
    dense, plain = tables.head_race(case), tables.step_race(step["models"]["addressnet_20"])
    ms = latency["models"]["enhanced_addressnet_a"]["ms"]

    def best(runtime: str) -> float:
        return min(own[1] for side, own in ms.items() if side.startswith(f"{runtime}:"))

    return {
        f"Training step, 200,000 classes\n{tables.hardware(head)}": {
            "nn.Linear": dense.theirs[1],
            "lit_shift, choosing for each sample": case["scanning"]["ms"][1],
            "lit_shift, choosing for the batch": dense.ours[1],
        },
        f"Training step, AddressNet-20\n{tables.hardware(step)}": {
            "Plain PyTorch": plain.theirs[1],
            "lit_shift": plain.ours[1],
        },
        f"One image, Enhanced AddressNet-A\n{tables.hardware(latency)}": {
            **{runtime: best(runtime) for runtime in ("OpenVINO", "ONNX Runtime")},
            "lit_shift": ms["ours"][1],
        },
    }


def draw() -> None:
    """The file's description has its figures, by which a test tells that it is current."""
    figure = Figure(figsize=(10, 2.1), layout="constrained")
    for axes, (title, bars) in zip(figure.subplots(1, 3), panels().items(), strict=True):
        for row, (name, ms) in enumerate(bars.items()):
            axes.barh(row, ms, 0.4, color=OURS if "lit_shift" in name else THEIRS)
            axes.text(0, row - 0.27, f"{name}: {tables.number(ms)} ms", fontsize=10)
        axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
        axes.set(ylim=(2.3, -0.7), xlim=(0, 1.1 * max(bars.values())))
        axes.set_axis_off()
    figure.savefig(PATH, dpi=130, metadata={"Description": json.dumps(panels())})
