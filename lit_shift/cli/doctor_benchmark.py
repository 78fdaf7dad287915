"""`lit-shift doctor --benchmark`: times lit_shift beside plain PyTorch on the user's device."""

import copy
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import timm
import torch
import torch.nn.functional as F
from torch import nn

from lit_shift.cli.allocator import keep_freed_memory
from lit_shift.compiler.optimize import optimize_for_inference
from lit_shift.inference.sliced import with_sliced_shifts
from lit_shift.wta import HashedSGD, WTAHashHead

TRAINED, SERVED = "addressnet_20", "enhanced_addressnet_a"
BATCH, WIDTH, CLASSES = 128, 256, 200_000
SECONDS, FEWEST_ROUNDS = 10, 3  # of each race
SGD: dict[str, Any] = {"lr": 0.01, "momentum": 0.9}


class Race(NamedTuple):
    title: str
    ours: Callable[[], object]
    plain: Callable[[], object]
    calls: int = 1  # of ours in a round


@contextmanager
def _backend(name: str) -> Iterator[None]:
    before, os.environ["LIT_SHIFT_BACKEND"] = os.environ.get("LIT_SHIFT_BACKEND"), name
    try:
        yield
    finally:
        del os.environ["LIT_SHIFT_BACKEND"]
        os.environ.update({} if before is None else {"LIT_SHIFT_BACKEND": before})


def _training_type(device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16


def _stepper(
    model: nn.Module, optimizer: torch.optim.Optimizer, x: torch.Tensor, classes: int
) -> Callable[[], None]:
    """`x` is several batches, which take turns. Features get a gradient, as a network's would."""
    targets = torch.randint(classes, x.shape[:2], device=x.device)
    batches = itertools.cycle(zip(x, targets, strict=True))
    dtype = _training_type(x.device)

    def step() -> None:
        inputs, labels = next(batches)
        with torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32):
            loss = F.cross_entropy(model(inputs.detach().requires_grad_(x.dim() == 3)), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _network(device: torch.device) -> Race:
    model = timm.create_model(TRAINED, num_classes=100).to(device)
    x = torch.randn(2, BATCH, 3, 32, 32, device=device)
    ours, plain = (
        _stepper(own, torch.optim.SGD(own.parameters(), **SGD, fused=True), x, 100)
        for own in (model, with_sliced_shifts(model))
    )
    return Race(f"Training step of {TRAINED}, batch {BATCH}", ours, plain)


def _head(device: torch.device) -> Race:
    """A round of ours is long enough to hold a rehash."""
    dense = nn.Linear(WIDTH, CLASSES, device=device)
    head = WTAHashHead.from_linear(copy.deepcopy(dense))
    steps = head.settings["rehash_every"]
    x = torch.randn(steps, BATCH, WIDTH, device=device)
    ours = _stepper(head, HashedSGD(head, **SGD), x, CLASSES)
    plain = _stepper(dense, torch.optim.SGD(dense.parameters(), **SGD, fused=True), x, CLASSES)
    return Race(f"Training step of a {WIDTH} x {CLASSES:,} head, batch {BATCH}", ours, plain, steps)


def _latency(device: torch.device) -> Race:
    model: Any = timm.create_model(SERVED).to(device).eval()
    x = torch.randn(1, *model.pretrained_cfg["input_size"], device=device)
    ours, plain = (
        torch.inference_mode()(partial(own, x))
        for own in (optimize_for_inference(model), with_sliced_shifts(model))
    )
    return Race(f"Inference of {SERVED}, batch 1, float32", ours, plain, 10)


def _medians(race: Race, device: torch.device) -> tuple[float, float]:
    """Milliseconds of a call of each side. They take turns, and the first round only warms up."""
    wait, ahead = torch.get_device_module(device).synchronize, 1 if device.type == "cpu" else 10

    def timed(run: Callable[[], object], calls: int, backend: str) -> float:
        with _backend(backend):
            wait()
            start = time.perf_counter()
            for _ in range(calls):
                run()
            wait()
            return (time.perf_counter() - start) * 1e3 / calls

    rounds: list[tuple[float, float]] = []
    end = time.perf_counter() + SECONDS
    while len(rounds) <= FEWEST_ROUNDS or time.perf_counter() < end:
        ours = timed(race.ours, race.calls * ahead, "native")
        rounds.append((ours, timed(race.plain, ahead, "reference")))
    ours, plain = map(statistics.median, zip(*rounds[1:], strict=True))
    return ours, plain


def run() -> None:
    """On the current GPU, or without one on the CPU. The kernels have been checked by now."""
    keep_freed_memory()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    where = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
    kind = str(_training_type(device)).removeprefix("torch.")
    print(f"\nOn {where}, training in {kind}. The peer is eager: torch.compile may be faster.")
    print(f"{'':56}{'lit_shift':>12}{'PyTorch':>12}{'Speed-up':>10}", flush=True)
    torch.backends.cudnn.benchmark = True
    for make in (_network, _head, _latency):
        ours, plain = _medians(race := make(device), device)
        print(f"{race.title:56}{ours:9.2f} ms{plain:9.2f} ms{plain / ours:9.1f}x", flush=True)
