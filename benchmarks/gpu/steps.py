"""Races 16-bit training steps on a GPU against eager, torch.compile and CUDA graphs.

python -m benchmarks.gpu.steps

The type is bfloat16, or float16 on a T4. The targets are for the full sizes, which need 60 GB. A
smaller GPU takes sizes that fit 15 GB. With `--device cpu` it is a rehearsal: the same code at toy
sizes, without CUDA graphs.
"""

import copy
import gc
import os
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.common import devices, harness
from benchmarks.common.plain import plain_variants
from benchmarks.common.turns import SGD, Turn, turn
from benchmarks.training.step import stepper
from lit_shift import HashedSGD, WTAHashHead


class Sizes(NamedTuple):
    batches: dict[str, int]
    heads: dict[str, tuple[int, tuple[int, ...]]]  # the width, and numbers of classes


CLASSES = (10_000, 30_000, 100_000, 300_000, 1_000_000)
FULL = Sizes(
    {"addressnet_20": 128, "enhanced_addressnet_a": 256, "head": 512, "language_head": 8192},
    {"head": (512, CLASSES), "language_head": (2048, (128_256,))},
)
SMALL = Sizes(
    {**FULL.batches, "enhanced_addressnet_a": 32, "language_head": 1024},
    {"head": (512, CLASSES[:-1]), "language_head": (768, (50_257,))},
)
TOY = Sizes(
    {"addressnet_20": 2, "enhanced_addressnet_a": 2, "head": 16, "language_head": 32},
    {"head": (512, CLASSES[:1]), "language_head": (256, (5000,))},
)
TARGETS = {"addressnet_20": 2.0, "enhanced_addressnet_a": 2.0, "head": 10.0, "language_head": 4.0}

FORMS = ["reference", "sliced", "sliced, matmul", "channels-last"]
COMPILED_FORMS = [f"compiled {form}" for form in FORMS]
NETWORK_SIDES, HEAD_SIDES = (
    ["native", *FORMS, *COMPILED_FORMS],
    ["native", "dense", "compiled dense"],
)
SIDES = NETWORK_SIDES + HEAD_SIDES[1:]
YARDSTICK = "sliced, matmul"  # of errors: it needs no search for cuDNN's grouped convolutions
DROP_BEYOND = 1.5


def sizes_for(device: str) -> Sizes:
    if device == "cpu":
        return TOY
    return FULL if torch.cuda.get_device_properties().total_memory > 60e9 else SMALL


def _wrong_sides(
    steps: dict[str, Callable[[], Any]], exact: Tensor, yardstick: Callable[[], Any]
) -> tuple[dict[str, float], list[str]]:
    """Each side's error in the gradients, and the sides with over twice that of plain PyTorch."""

    def error(step: Callable[[], Any]) -> float:
        return ((step()[1] - exact).norm() / exact.norm()).item()

    errors = {side: error(step) for side, step in {**steps, YARDSTICK: yardstick}.items()}
    return errors, [side for side in steps if not errors[side] < 2 * errors[YARDSTICK]]


def network_turns(
    name: str, batch: int, device: str, sides: Collection[str]
) -> tuple[dict[str, Turn], dict[str, Any]]:
    """Forward and backward passes. If ours is among them, all are first checked against float32."""
    model = timm.create_model(name, device=device)
    images = torch.randn(batch, *model.pretrained_cfg["input_size"], device=device)
    labels = torch.randint(model.num_classes, (batch,), device=device)
    models = plain_variants(model)
    torch.backends.cudnn.benchmark = False  # these two calls are not timed
    if any("channels-last" in side for side in sides):
        stepper(models["channels-last"], "reference", images[:2], labels[:2])()  # makes its indices
    exact = stepper(models[YARDSTICK], "reference", images, labels)() if "native" in sides else None
    torch.backends.cudnn.benchmark = True
    torch.compiler.reset()
    models["native"] = model
    for form, side in zip(FORMS, COMPILED_FORMS, strict=True):
        if side in sides:
            models[side] = torch.compile(copy.deepcopy(models[form]), dynamic=False)
    half = devices.half_type(device)
    every = {
        side: stepper(own, "native" if own is model else "reference", images, labels, half)
        for side, own in models.items()
    }
    steps, facts = {side: step for side, step in every.items() if side in sides}, {}
    if exact:
        errors, wrong = _wrong_sides(steps, exact[1], every[YARDSTICK])
        if "native" in wrong:
            raise SystemExit(f"{name}: the gradients' errors against float32 are {errors}")
        steps = {side: step for side, step in steps.items() if side not in wrong}
        facts = {"gradient_errors": errors, "dropped_as_wrong": wrong}
    return {side: (step, 1) for side, step in steps.items()}, facts


def head_turns(
    width: int, classes: int, batch: int, device: str, sides: Collection[str]
) -> dict[str, Turn]:
    """Whole steps, with the optimizer's. A turn of ours is long enough to hold a rehash."""
    os.environ["LIT_SHIFT_BACKEND"] = "native"
    layer = nn.Linear(width, classes, device=device)
    data = [
        (torch.randn(batch, width, device=device).div(8).requires_grad_(), labels)
        for labels in torch.randint(classes, (16, batch), device=device)
    ]
    # A CUDA graph cannot hold autocast's cache.
    in_halves = torch.autocast(device, devices.half_type(device), cache_enabled=False)

    def dense(x: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(layer(x), labels)

    torch.compiler.reset()
    optimizer = torch.optim.SGD(layer.parameters(), **SGD, fused=True)
    losses = {"dense": dense, "compiled dense": torch.compile(dense, dynamic=False)}
    turns = {
        s: turn(in_halves(loss), optimizer, data, 1) for s, loss in losses.items() if s in sides
    }
    if "native" in sides:
        hashed = WTAHashHead.from_linear(copy.deepcopy(layer))
        with torch.no_grad():
            values, chosen = hashed.topk(data[0][0], 8)
            expected = layer(data[0][0]).gather(1, chosen)
            torch.testing.assert_close(values, expected, atol=1e-3, rtol=0)
        turns["native"] = turn(in_halves(hashed.loss), HashedSGD(hashed, **SGD), data, 16)
    return turns


def measure(part: str, device: str, sides: Collection[str], rounds: int) -> dict[str, Any]:
    sizes = sizes_for(device)
    batch = sizes.batches[part]
    if part not in sizes.heads:
        turns, facts = network_turns(part, batch, device, sides)
        result = devices.contest(turns, device, rounds, DROP_BEYOND)
    else:
        width, classes = sizes.heads[part]
        heads = {
            n: devices.contest(
                head_turns(width, n, batch, device, sides), device, rounds, DROP_BEYOND
            )
            for n in classes
        }
        ratios = {n: own["speed_up"] for n, own in heads.items() if "speed_up" in own}
        wins = next((n for n, ratio in ratios.items() if ratio[1] > 1), None)
        result = heads[classes[-1]]
        facts = {"width": width, "classes": classes[-1], "wins_from": wins, "by_classes": ratios}
    target = {"target": TARGETS[part]} if sizes is FULL else {}
    return {"batch": batch, "type": str(devices.half_type(device)), **result, **target, **facts}


def fill_compile_cache(part: str, device: str, sides: Collection[str]) -> None:
    """One step of each side. Processes can do this side by side, before one process races them."""
    sizes = sizes_for(device)
    batch = sizes.batches[part]
    if part in sizes.heads:
        width, classes = sizes.heads[part]
        groups = (head_turns(width, n, batch, device, sides) for n in classes)
    else:
        groups = iter([network_turns(part, batch, device, sides)[0]])
    for turns in groups:
        for run, _ in turns.values():
            run()


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--parts", nargs="+", choices=list(TARGETS), default=list(TARGETS))
    listed = f"any of: {'; '.join(SIDES)}. By default all, but on the CPU no compiled network"
    parser.add_argument("--sides", nargs="+", choices=SIDES, metavar="SIDE", help=listed)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--compile-only", action="store_true", help="only fill torch's cache")
    args = parser.parse_args()
    sides = args.sides or [s for s in SIDES if args.device == "cuda" or s not in COMPILED_FORMS]
    results = {}
    for part in args.parts:
        own = HEAD_SIDES if part in FULL.heads else NETWORK_SIDES
        if not set(sides) & set(own):
            parser.error(f"{part} has none of these sides; it has {'; '.join(own)}")
    for part in args.parts:
        torch.manual_seed(0)
        if args.compile_only:
            fill_compile_cache(part, args.device, sides)
            continue
        results[part] = result = measure(part, args.device, sides, args.rounds)
        for side, ms in result["ms"].items():
            print(f"{part}, {side}: {harness.spread(ms)} ms", flush=True)
        devices.report(part, result)
        devices.write(results, args.device, args.out)
        gc.collect()  # a graph's memory is held until the graph is gone


if __name__ == "__main__":
    main()
