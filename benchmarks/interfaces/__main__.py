"""Times each feature as users call it, beside what they would do instead, at two sizes.

python -m benchmarks.interfaces [NAME ...] [--scales 1 10]

A NAME selects the cases whose names contain it. The table is sorted by the gap: our time over that
of the fastest alternative. It needs Linux, g++, CMake and the extra `onnx`, and no data.

A time is the median of alternating rounds; a case of several seconds runs once or twice. MB is the
resident memory that the first call adds at its peak, or a new process's whole peak. Ours runs
first, so it also pays for code that both sides load. A limit is a part of the work alone, such as
the network without the decoder.
"""

import ctypes
import gc
import multiprocessing
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import harness, runtimes
from benchmarks.interfaces import commands, heads, networks, serving  # noqa: F401  (they add cases)
from benchmarks.interfaces.case import CASES, Command, Inputs, Race

SECONDS = 1.5  # for the rounds of one race, unless a single one takes longer


def _resident(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def _first_call(side: runtimes.Side) -> tuple[Any, float, float]:
    """The result, the milliseconds, and the peak megabytes: a command's, or what a call adds."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before, start = _resident("VmRSS"), time.perf_counter()
    result = side()
    taken = (time.perf_counter() - start) * 1e3
    added = side.megabytes if isinstance(side, Command) else _resident("VmHWM") - before
    return result, taken, added


def measure(race: Race) -> dict[str, Any]:
    sides = {"ours": race.ours, **race.alternatives, **race.limits}
    first = {name: _first_call(side) for name, side in sides.items()}
    if race.tolerance is not None:
        for name in race.alternatives:
            ours, theirs = (torch.as_tensor(first[n][0]).double() for n in ("ours", name))
            if not (error := (ours - theirs).norm() / theirs.norm()) <= race.tolerance:
                raise SystemExit(f"{name} differs from ours by {error:.2g}")
    times = {name: [taken] for name, (_, taken, _) in first.items()}
    each_round = sum(taken for (taken,) in times.values()) / 1e3
    if each_round < SECONDS / 10:
        times = runtimes.bursts(sides, 3)
    elif each_round < 4 * SECONDS:
        times = harness.race(sides, max(int(SECONDS / each_round), 1), warm_ups=0)
    best = runtimes.fastest(times, race.alternatives.__contains__) if race.alternatives else None
    ms = {name: float(f"{statistics.median(own):.4g}") for name, own in times.items()}
    return {
        "work": race.work,
        "ms": ms,
        "megabytes": {name: round(added, 1) for name, (*_, added) in first.items()},
        "fastest_alternative": best,
        "limits": [*race.limits],
        "gap": best and round(ms["ours"] / ms[best], 3),
    }


def run_case(name: str, work: Path, scales: list[float]) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    races = filter(None, (CASES[name](Inputs(work, scale)) for scale in scales))
    return [{"case": name, **measure(race)} for race in races]


def table(rows: list[dict[str, Any]]) -> str:
    lines = [
        "| Case | Work | Ours, ms | MB | Instead | ms | MB | Gap | Limit, ms |",
        "|---" * 9 + "|",
    ]
    for row in sorted(rows, key=lambda row: -(row["gap"] or 0)):
        ms, memory, best = row["ms"], row["megabytes"], row["fastest_alternative"]
        cells = [f"`{row['case']}`", row["work"], f"{ms['ours']:,g}", f"{memory['ours']:,.0f}"]
        cells += (
            [best, f"{ms[best]:,g}", f"{memory[best]:,.0f}", f"{row['gap']:.2f}"]
            if best
            else [""] * 4
        )
        cells.append("; ".join(f"{name}: {ms[name]:,g}" for name in row["limits"]))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--scales", nargs="+", type=float, default=[1, 10])
    parser.add_argument("--work", type=Path, help="a folder that keeps the inputs for another run")
    args = parser.parse_args()
    if unknown := [part for part in args.names if not any(part in name for name in CASES)]:
        parser.error(f"no case's name contains {unknown[0]!r}; they are {', '.join(CASES)}")
    rows = []
    gc.freeze()
    with tempfile.TemporaryDirectory() as temporary:
        (work := args.work or Path(temporary)).mkdir(exist_ok=True)
        for name in CASES:
            if any(part in name for part in args.names or [""]):
                # A process of its own keeps a case's threads and allocator from the next.
                with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
                    rows += child.submit(run_case, name, work, args.scales).result()
                print(name, rows[-1]["ms"], flush=True)
    print(table(rows))
    harness.save({"rows": rows}, args.out)


if __name__ == "__main__":
    main()
