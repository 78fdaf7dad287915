"""Races the kernels against the best of several peers, on a GPU or, as a rehearsal, on the CPU."""

import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from benchmarks import harness
from benchmarks.turns import Turn


def captured(run: Callable[[], object]) -> Callable[[], object]:
    """The call as one CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            run()
    with torch.cuda.graph(graph, stream=stream):
        run()
    return graph.replay


def contest(turns: Mapping[str, Turn], device: str, rounds: int) -> dict[str, Any]:
    """On a GPU each side also runs as a CUDA graph. Our sides' names start with "native"."""
    sides, repeats = dict(turns), 1
    if device == "cuda":
        repeats = 4  # so that the host runs ahead, as it does in a loop
        graphs = {name: turn for name, turn in turns.items() if "graph" not in name}
        sides |= {f"{name}, graph": (captured(run), steps) for name, (run, steps) in graphs.items()}

    def awaited(run: Callable[[], object]) -> Callable[[], None]:
        def call() -> None:
            for _ in range(repeats):
                run()
            torch.get_device_module(device).synchronize()

        return call

    raw = harness.race({name: awaited(run) for name, (run, _) in sides.items()}, rounds)
    times = {name: [ms / repeats / sides[name][1] for ms in own] for name, own in raw.items()}
    ranked = sorted(times, key=lambda name: statistics.median(times[name]))
    ours, peer = (next(n for n in ranked if n.startswith("native") == own) for own in (True, False))
    return {
        "ms": {name: harness.quartiles(times[name]) for name in ranked},
        "compared": [peer, ours],
        "speed_up": harness.speed_up(times[peer], times[ours]),
    }


def save(results: Mapping[str, Any], device: str, path: Path | None) -> None:
    for name, result in results.items():
        if "compared" not in result:
            continue
        peer, ours = result["compared"]
        target = f"; the target is {result['target']}×" if "target" in result else ""
        print(f"{name}: {ours} is {harness.spread(result['speed_up'])}× {peer}{target}")
    where = torch.cuda.get_device_name() if device == "cuda" else "none"
    harness.save({"gpu": where, **results}, path)
