"""Races whole training steps of the hashed head, at its defaults, against nn.Linear.

python -m benchmarks.head.step

Features are random. So are the labels, which spreads a batch over the most rows; under AdamW they
follow Zipf's law. A hashed turn is a whole period, so probes and rehashing are counted. Random
features have no rivals, so the head keeps to its pool. `scanning` is a head that may have none.
"""

import copy
import itertools
import logging
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import lightning
import timm
import torch
import torch.nn.functional as F
from timm.loss import LabelSmoothingCrossEntropy, SoftTargetCrossEntropy
from torch import Tensor, nn

from benchmarks.common import harness
from benchmarks.common.turns import SGD, Batch, Turn, turn
from benchmarks.head import tasks
from lit_shift import HashedAdamW, HashedSGD, WTAHashHead, swap_head
from lit_shift.native.backend import kernels
from lit_shift.training import WTAHashCallback

BATCH = 256
# Without the processor's instructions for it, bfloat16 is many times slower than float32.
TYPES = ("float32", "bfloat16") if kernels().has_bfloat16() else ("float32",)


def batches(width: int, classes: int, count: int = 64, size: int = BATCH) -> list[Batch]:
    return [(torch.randn(size, width) / 8, torch.randint(classes, (size,))) for _ in range(count)]


def dense_turn(layer: nn.Linear, data: list[Batch], kind: str, adamw: bool = False) -> Turn:
    layer = copy.deepcopy(layer)

    def loss(x: Tensor, labels: Tensor) -> Tensor:
        if kind == "linear_cross_entropy":
            options = nn.LinearCrossEntropyOptions()
            return F.linear_cross_entropy(
                x, layer.weight, labels, linear_bias=layer.bias, options=options
            )
        with torch.autocast("cpu", enabled=kind == "bfloat16"):
            return F.cross_entropy(layer(x), labels)

    def in_pieces(x: Tensor, labels: Tensor) -> Tensor:
        """At a million classes, a whole batch's logits and their gradients would take 12 GB."""
        if layer.out_features < 1_000_000:
            return loss(x, labels)
        count = 8
        *others, last = zip(x.chunk(count), labels.chunk(count), strict=True)
        for piece in others:
            (loss(*piece) / count).backward()
        return loss(*last) / count

    make = torch.optim.AdamW if adamw else partial(torch.optim.SGD, **SGD)
    return turn(in_pieces, make(layer.parameters(), fused=True), data, 1)


def hashed_turn(
    layer: nn.Linear, data: list[Batch], optimizer: Callable, pools: bool = True, **settings: Any
) -> Turn:
    head = WTAHashHead.from_linear(copy.deepcopy(layer), **settings)
    head.selector.adapts &= pools
    with torch.no_grad():
        logits, classes, _ = head.active_logits(data[0][0][:64])
        torch.testing.assert_close(logits, layer(data[0][0][:64]).gather(1, classes))
    return turn(head.loss, optimizer(head), data, head.settings["rehash_every"])


def report(title: str, times: dict[str, list[float]], **more: dict[str, Any]) -> dict[str, Any]:
    print(f"\n{title}: ms a step, and the ratio to 'hashed'; median (quartiles)")
    rows = {}
    for name, own in times.items():
        ms, ratio = harness.quartiles(own), harness.speed_up(own, times["hashed"])
        extra = {key: values[name] for key, values in more.items()}
        rows[name] = {"ms": ms, "hashed_speed_up": ratio, **extra}
        print(f"  {name:22} {harness.spread(ms):>26} {harness.spread(ratio):>24}×", *extra.items())
    return rows


def race(title: str, turns: dict[str, Turn], rounds: int) -> dict[str, Any]:
    times = harness.race({name: run for name, (run, _) in turns.items()}, rounds)
    per_step = {name: [ms / turns[name][1] for ms in own] for name, own in times.items()}
    peaks = {name: harness.peak_megabytes(run) for name, (run, _) in turns.items()}
    return report(title, per_step, peak_mb=peaks)


def layer_alone(classes: int, input_grad: bool, all_peers: bool, rounds: int) -> dict[str, Any]:
    layer, data = nn.Linear(4096, classes), batches(4096, classes)
    for x, _ in data:
        x.requires_grad_(input_grad)
    chunked = all_peers and hasattr(F, "linear_cross_entropy")
    kinds = [*TYPES, "linear_cross_entropy"] if chunked else TYPES
    turns = {kind: dense_turn(layer, data, kind) for kind in kinds}
    optimizer = partial(HashedSGD, **SGD)
    turns["hashed"] = hashed_turn(layer, data, optimizer)
    turns["scanning"] = hashed_turn(layer, data, optimizer, pools=False)
    if all_peers:
        turns["hashed, unsampled"] = hashed_turn(layer, data, optimizer, num_sampled=0)
        turns["hashed, votes"] = hashed_turn(layer, data, optimizer, scoring="votes")
    return race(f"4096 × {classes}, input gradient {input_grad}", turns, rounds)


def under_adamw(classes: int, rounds: int) -> dict[str, Any]:
    layer, data = nn.Linear(256, classes), batches(256, classes, size=1024)
    ranked = torch.randperm(classes)
    data = [(x.requires_grad_(), ranked[tasks.zipf(classes, len(x))]) for x, _ in data]
    kinds = TYPES if classes <= 1_000_000 else ()
    turns = {kind: dense_turn(layer, data, kind, adamw=True) for kind in kinds}
    turns["hashed"] = hashed_turn(layer, data, HashedAdamW)
    if classes <= 200_000:
        turns["scanning"] = hashed_turn(layer, data, HashedAdamW, pools=False)
        turns["hashed, torch's AdamW"] = hashed_turn(
            layer, data, lambda head: torch.optim.AdamW(head.parameters(), fused=True)
        )
    return race(f"256 × {classes}, batch 1024, AdamW, input gradient", turns, rounds)


def own_loss_turn(
    layer: nn.Linear, data: list[Batch], criterion: Any, optimizer: Callable, holds: bool = False
) -> Turn:
    """Without a criterion, the loss is the head's. A loop that `holds` keeps its last logits."""
    head, held = WTAHashHead.from_linear(copy.deepcopy(layer)), []

    def loss(x: Tensor, target: Tensor) -> Tensor:
        if criterion is None:
            return head.loss(x, target)
        logits = head(x)
        held[:] = [logits] * holds
        return criterion(logits, target)

    x, target = data[0]
    exact = (criterion or F.cross_entropy)(layer(x), target)
    torch.testing.assert_close(loss(x, target), exact, rtol=0.01, atol=0)
    return turn(loss, optimizer(head), data, head.settings["rehash_every"])


def own_loss(kind: str, rounds: int) -> dict[str, Any]:
    """A user's loss of `head(x)`, which is 'hashed', against `head.loss`."""
    width, classes = (4096, 10_184) if kind == "wide" else (512, 100_000)
    layer, data = nn.Linear(width, classes), batches(width, classes, 4 if kind == "soft" else 64)
    data = [
        (x.requires_grad_(), F.one_hot(y, classes).float() if kind == "soft" else y)
        for x, y in data
    ]
    optimizer: Callable = {
        "torch's AdamW": lambda head: torch.optim.AdamW(head.parameters(), fused=True),
        "wide": partial(HashedSGD, **SGD),
    }.get(kind, HashedAdamW)
    side = partial(own_loss_turn, layer, data, optimizer=optimizer)
    turns = {"hashed": side(F.cross_entropy), "head.loss": side(None)}
    if kind == "soft":
        turns["timm's loss"] = side(SoftTargetCrossEntropy())
    else:
        turns["holding the logits"] = side(F.cross_entropy, holds=True)
    if kind == "HashedAdamW":
        turns["timm's smoothing"] = side(LabelSmoothingCrossEntropy())
        chunked = ["linear_cross_entropy"] if hasattr(F, "linear_cross_entropy") else []
        turns |= {name: dense_turn(layer, data, name, adamw=True) for name in (*TYPES, *chunked)}
    return race(f"{width} × {classes}, a loss of the user's, {kind}", turns, rounds)


class UsersModule(lightning.LightningModule):
    """Knows nothing of lit_shift, and times its own epochs."""

    def __init__(self) -> None:
        super().__init__()
        self.fc = nn.Linear(512, 100_000)
        self.optimizer = torch.optim.AdamW(self.parameters(), fused=True)
        self.times: list[float] = []

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(x)

    def training_step(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self(batch[0].requires_grad_()), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer

    def on_train_epoch_start(self) -> None:
        self.start = time.perf_counter()

    def on_train_epoch_end(self) -> None:
        self.times.append((time.perf_counter() - self.start) * 1e3 / self.global_step)


def drop_in(rounds: int) -> dict[str, Any]:
    """A hashed turn is 50 steps, so it includes one of the callback's measurements."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    data = batches(512, 100_000, 50)
    modules = {name: UsersModule() for name in (*TYPES, "hashed")}
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    for _, (name, module) in itertools.product(range(rounds + 1), modules.items()):
        callbacks = [WTAHashCallback()] if name == "hashed" else []
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=1,
            precision="bf16-mixed" if name == "bfloat16" else "32-true",
            callbacks=callbacks,
            enable_model_summary=False,
            **quiet,
        )
        trainer.fit(module, iter(data if callbacks else data[:3]))
    return report("512 × 100000, callback and AdamW", {n: m.times[1:] for n, m in modules.items()})


def whole_model(classes: int, rounds: int) -> dict[str, Any]:
    data = [(torch.randn(32, 3, 64, 64), torch.randint(classes, (32,))) for _ in range(16)]
    dense = timm.create_model("resnet18", num_classes=classes).to(memory_format=torch.channels_last)
    hashed = swap_head(copy.deepcopy(dense))

    def loss(model: nn.Module, kind: str, images: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=kind == "bfloat16"):
            return F.cross_entropy(model(images), labels)

    plain, sparse = torch.optim.SGD(dense.parameters(), **SGD, fused=True), HashedSGD(hashed, **SGD)
    turns = {kind: turn(partial(loss, dense, kind), plain, data, 2) for kind in TYPES}
    for kind in TYPES:
        name = "hashed" if kind == TYPES[-1] else f"hashed, {kind}"
        turns[name] = turn(partial(loss, hashed, kind), sparse, data, 16)
    return race(f"ResNet-18, 64 pixels, batch 32, {classes} classes", turns, rounds)


CASES: dict[str, Callable[[int], dict[str, Any]]] = {
    "fixed_features": lambda rounds: layer_alone(10_184, False, True, rounds),
    "input_gradient": lambda rounds: layer_alone(10_184, True, False, rounds),
    "ten_times_the_classes": lambda rounds: layer_alone(101_840, False, False, rounds // 2),
    "adamw_18000": lambda rounds: under_adamw(18_000, rounds),
    "adamw_200000": lambda rounds: under_adamw(200_000, rounds // 2),
    "adamw_1000000": lambda rounds: under_adamw(1_000_000, rounds // 4),
    "adamw_2000000": lambda rounds: under_adamw(2_000_000, rounds // 4),
    "own_loss": lambda rounds: own_loss("HashedAdamW", rounds // 2),
    "own_loss_torch_adamw": lambda rounds: own_loss("torch's AdamW", rounds // 2),
    "own_loss_soft": lambda rounds: own_loss("soft", rounds // 2),
    "own_loss_wide": lambda rounds: own_loss("wide", rounds),
    "drop_in": lambda rounds: drop_in(rounds // 3),
    "resnet18_10000": lambda rounds: whole_model(10_000, rounds // 3),
    "resnet18_300000": lambda rounds: whole_model(300_000, rounds // 3),
}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=12, help="slow cases take a share of these")
    args = parser.parse_args()
    harness.restart_with_tuned_allocator()
    torch.manual_seed(0)
    results = {case: CASES[case](max(args.rounds, 8)) for case in args.cases}
    harness.save({"rounds": args.rounds, "cases": results}, args.out)


if __name__ == "__main__":
    main()
