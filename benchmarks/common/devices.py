"""Races the kernels against the best of several peers, on a GPU or, as a rehearsal, on the CPU."""

import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import harness
from benchmarks.common.turns import Turn

Call = Callable[[], object]


def half_type(device: str) -> torch.dtype:
    """bfloat16, but float16 on a GPU whose tensor cores lack it, such as a T4."""
    old = device == "cuda" and torch.cuda.get_device_capability() < (8, 0)
    return torch.float16 if old else torch.bfloat16


class GraphPool:
    """Captures calls as CUDA graphs that share their memory, so none may keep what it allocates."""

    def __init__(self) -> None:
        self.stream, self.pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def capture(self, run: Call) -> Call:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # other streams' spare memory is of no use to this one
        with torch.cuda.stream(self.stream):
            for _ in range(3):
                run()
        with torch.cuda.graph(graph, self.pool, self.stream):
            run()
        return graph.replay


def _is_ours(side: str) -> bool:
    return side.startswith("native")


def _as_graphs(turns: Mapping[str, Turn]) -> dict[str, Turn]:
    peers = GraphPool()
    return {
        f"{name}, graph": ((GraphPool() if _is_ours(name) else peers).capture(run), steps)
        for name, (run, steps) in turns.items()
        if "graph" not in name
    }


def _least_ms(run: Call, steps: int, wait: Call) -> float:
    """The least of three calls, each awaited."""
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        run()
        wait()
        seconds.append(time.perf_counter() - start)
    return min(seconds) * 1e3 / steps


def contest(
    turns: Mapping[str, Turn], device: str, rounds: int, drop_beyond: float | None = None
) -> dict[str, Any]:
    """Times each side, and compares the best of ours, named "native...", with the best peer.

    On a GPU each side also runs as a CUDA graph. A peer whose first timing is over `drop_beyond`
    times the best peer's is left out of the rounds, and recorded with that timing.
    """
    sides, repeats, wait = dict(turns), 1, torch.get_device_module(device).synchronize
    if device == "cuda":
        repeats = 4  # so that the host runs ahead, as it does in a loop
        sides |= _as_graphs(turns)
    result: dict[str, Any] = {}
    if drop_beyond:
        first = {name: _least_ms(*turn, wait) for name, turn in sides.items() if not _is_ours(name)}
        slow = [name for name, ms in first.items() if ms > drop_beyond * min(first.values())]
        result["dropped_after_first_ms"] = {name: float(f"{first[name]:.4g}") for name in slow}
        sides = {name: turn for name, turn in sides.items() if name not in slow}

    def awaited(run: Call) -> Call:
        def call() -> None:
            for _ in range(repeats):
                run()
            wait()

        return call

    raw = harness.race({name: awaited(run) for name, (run, _) in sides.items()}, rounds)
    times = {name: [ms / repeats / sides[name][1] for ms in own] for name, own in raw.items()}
    ranked = sorted(times, key=lambda name: statistics.median(times[name]))
    result = {"ms": {name: harness.quartiles(times[name]) for name in ranked}, **result}
    ours, peer = (next((n for n in ranked if _is_ours(n) == own), None) for own in (True, False))
    if ours and peer:
        result |= {"compared": [peer, ours], "speed_up": harness.speed_up(times[peer], times[ours])}
    return result


def report(name: str, result: Mapping[str, Any]) -> None:
    if "compared" in result:
        peer, ours = result["compared"]
        target = f"; the target is {result['target']}×" if "target" in result else ""
        print(f"{name}: {ours} is {harness.spread(result['speed_up'])}× {peer}{target}", flush=True)


def write(results: Mapping[str, Any], device: str, path: Path | None) -> None:
    where = torch.cuda.get_device_name() if device == "cuda" else "none"
    harness.write({"hardware": harness.hardware(device), "gpu": where, **results}, path)


def save(results: Mapping[str, Any], device: str, path: Path | None) -> None:
    for name, result in results.items():
        report(name, result)
    write(results, device, path)
