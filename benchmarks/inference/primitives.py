"""The timing comparisons of the paper's Tables 2, 3 and 6, and shortcut shift against torch.cat.

python -m benchmarks.inference.primitives --device cpu

Each primitive races its baseline in a whole optimized network at batch 1, and as an operation: the
move with the 1×1 convolution beside it, on the same convolution kernel, at batch 32.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.common import devices, harness, runtimes
from lit_shift import ShiftConv2d, optimize_for_inference
from lit_shift.compiler.cpu_program import ChannelRange, CpuPlanner
from lit_shift.compiler.folding import Block, fold, shifted
from lit_shift.functional.moves import FOUR_WAYS
from lit_shift.models.layers import FeatureMapShift

# Part: (the baseline, ours, the paper's ratio)
NETWORKS = {
    "shuffle": ("addressnet_32_shuffle", "addressnet_32", 1.4),
    "padding": ("shiftresnet_32_four", "addressresnet_32_four", 1.1),
}
# The paper's GPU and CPU milliseconds.
TABLE_6 = {
    "shiftresnet_20": (2.5, 45.86),
    "shiftresnet_56": (7.0, 115.45),
    "shiftresnet_110": (14.2, 239.83),
    "addressnet_20": (2.9, 10.73),
    "addressnet_32": (4.8, 17.44),
    "addressnet_44": (6.2, 24.08),
    "enhanced_addressnet_20": (2.9, 16.86),
    "enhanced_addressnet_32": (4.9, 25.90),
    "enhanced_addressnet_44": (6.4, 29.14),
}
PARTS = ["operations", "networks", "table6"]


class CopyingPlanner(CpuPlanner):
    """Copies each joined map once more, as concatenation without shortcut shift does."""

    def block(self, x: ChannelRange, block: Block) -> ChannelRange:
        joined = super().block(x, block)
        if joined.region != x.region:
            return joined
        out = ChannelRange(int(not x.region), 0, joined.channels)
        self.copy(joined, shifted(out.channels, [0, 0]), out, block.conv2.groups)
        return out


def duel(baseline: runtimes.Side, ours: runtimes.Side, device: str, rounds: int) -> dict[str, Any]:
    def ten(run: runtimes.Side) -> tuple[runtimes.Side, int]:
        return lambda: [run() for _ in range(10)][-1], 10

    return devices.contest({"baseline": ten(baseline), "native": ten(ours)}, device, rounds)


def operations(device: str, rounds: int) -> dict[str, Any]:
    """At the first stage's sizes in the paper's networks."""

    def conv(inputs: int, outputs: int, **options: Any) -> tuple[ShiftConv2d, ShiftConv2d]:
        still = {**options, "directions": None, "channel_shift": False}
        moving, plain = (ShiftConv2d(inputs, outputs, **o, device=device) for o in (options, still))
        plain.load_state_dict(moving.state_dict())
        return moving, plain

    wide, narrow = (torch.randn(32, channels, 32, 32, device=device) for channels in (144, 48))
    (rolling, grouped), (moving, dense) = conv(144, 48, groups=3, directions=None), conv(48, 16)
    pad = FeatureMapShift(48, FOUR_WAYS)
    pairs = {
        "shuffle": (lambda: grouped(F.channel_shuffle(wide, 3)), lambda: rolling(wide), 12.7),
        "padding": (lambda: dense(pad(narrow)), lambda: moving(narrow), 1.3),
        "cat": (lambda: torch.cat([narrow, rolling(wide)], 1), lambda: rolling(wide, narrow), None),
    }
    torch.testing.assert_close(rolling(wide), grouped(wide.roll(-24, 1)))
    torch.testing.assert_close(moving(narrow)[..., 1:-1, 1:-1], dense(pad(narrow))[..., 1:-1, 1:-1])
    torch.testing.assert_close(pairs["cat"][0](), pairs["cat"][1]())
    return {
        f"{part}, operation": {**duel(baseline, ours, device, rounds), "paper": paper}
        for part, (baseline, ours, paper) in pairs.items()
    }


def optimized(name: str, device: str, planner: CpuPlanner | None = None) -> runtimes.Side:
    model, x = (each.to(device) for each in runtimes.realistic(name))
    fast: Any = optimize_for_inference(model)
    if planner:
        fast.program = planner.plan(fold(model))
    runtimes.errors({name: partial(fast, x)}, runtimes.eager(model, x)())
    return partial(fast, x)


def networks(device: str, rounds: int) -> dict[str, Any]:
    pairs = {
        part: (optimized(baseline, device), optimized(ours, device), paper)
        for part, (baseline, ours, paper) in NETWORKS.items()
    }
    if device == "cpu":  # a GPU's blocks copy their shortcut
        name = "enhanced_addressnet_20_concat"
        pairs["cat"] = (
            optimized(name, device, CopyingPlanner(torch.float32)),
            optimized(name, device),
            None,
        )
    return {
        f"{part}, network": {**duel(baseline, ours, device, rounds), "paper": paper}
        for part, (baseline, ours, paper) in pairs.items()
    }


def table6(device: str, rounds: int) -> dict[str, Any]:
    sides = {f"native {name}": optimized(name, device) for name in TABLE_6}
    if device == "cpu":
        ms = {name: harness.quartiles(own) for name, own in runtimes.bursts(sides, rounds).items()}
    else:
        ms = devices.contest({name: (run, 1) for name, run in sides.items()}, device, rounds)["ms"]
    for name, values in ms.items():
        print(f"{name:40} {harness.spread(values)} ms")
    return {"table6": {"ms": ms, "paper_gpu_and_cpu_ms": TABLE_6}}


@torch.no_grad()
def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    harness.restart_with_tuned_allocator()
    results = {}
    for part, run in zip(PARTS, (operations, networks, table6), strict=True):
        if part in args.parts:
            results |= run(args.device, args.rounds)
    devices.save(results, args.device, args.out)


if __name__ == "__main__":
    main()
