"""What every benchmark needs: a tuned allocator, alternating rounds, and a record of the run."""

import argparse
import json
import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.profiler import profile

from lit_shift.native.backend import instruction_set

# glibc keeps freed blocks up to these sizes, so neither side pays for page faults.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(4 << 30), "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    made.add_argument("--out", type=Path, help="a JSON file for the results")
    return made


def figure(rows: int = 1, columns: int = 1, **options: Any) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    made = Figure(figsize=(7, 2 + 2 * rows), layout="constrained")
    return made, made.subplots(rows, columns, **options)


def restart_with_tuned_allocator() -> None:
    if any(os.environ.get(name) != value for name, value in ALLOCATOR.items()):
        os.execve(sys.executable, sys.orig_argv, {**os.environ, **ALLOCATOR})


def clock() -> float:
    """For long runs. On one thread it counts processor time, which other work does not disturb."""
    return time.process_time() if torch.get_num_threads() == 1 else time.perf_counter()


def race(
    runners: Mapping[str, Callable[[], object]], rounds: int, warm_ups: int = 2
) -> dict[str, list[float]]:
    """Milliseconds per call. Every round runs each once, so noise hits them all alike."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(warm_ups):
        for run in runners.values():
            run()
    for _ in range(rounds):
        for name, run in runners.items():
            start = time.perf_counter()
            run()
            times[name].append((time.perf_counter() - start) * 1e3)
    return times


def quartiles(values: list[float]) -> list[float]:
    return [float(f"{q:.4g}") for q in statistics.quantiles(values, n=4, method="inclusive")]


def speed_up(slow: list[float], fast: list[float]) -> list[float]:
    """Quartiles of the ratio within each round."""
    return quartiles([a / b for a, b in zip(slow, fast, strict=True)])


def spread(values: list[float]) -> str:
    return f"{values[1]:.4g} ({values[0]:.4g} to {values[2]:.4g})"


def peak_megabytes(run: Callable[[], object]) -> float:
    """The most memory that torch's allocator held during the call, above what it held before."""
    with profile(profile_memory=True) as recording:
        run()
    events = [e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda e: e.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return round(peak / 1e6, 1)


def hardware(device: str = "cpu") -> dict[str, Any]:
    """The instruction set is asked of the CPU kernels, which a run on a GPU need not build."""
    info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", info, re.MULTILINE))
    return {
        "processor": fields or platform.processor(),
        "threads": torch.get_num_threads(),
        **({"instruction_set": instruction_set()} if device == "cpu" else {}),
        "torch": torch.__version__,
    }


def write(record: Mapping[str, Any], path: Path | None) -> None:
    """A run that is stopped meanwhile leaves the earlier file whole."""
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(path.name + ".draft")
        draft.write_text(json.dumps(record, indent=1) + "\n")
        draft.replace(path)


def save(results: Mapping[str, Any], path: Path | None) -> None:
    record = {"hardware": hardware(), **results}
    print(record["hardware"])
    write(record, path)
