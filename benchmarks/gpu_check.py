"""Everything that needs a GPU, in one command, without a network and within eight minutes.

python -m benchmarks.gpu_check --out results.json

It builds the kernels; then runs the op and model tests on the GPU, the stream and graph tests and
compute-sanitizer side by side, while the benchmarks' peers compile; then the benchmarks, alone.
`--device cpu --seconds 1200` rehearses the stages on the CPU kernels, with the `benchmarks` extra.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.gpu_latency import MODEL
from benchmarks.gpu_steps import TARGETS

ROOT = Path(__file__).parents[1]
SUITES = ["tests/functional", "tests/models", "tests/wta", "tests/inference"]
SUITES += ["tests/cuda/test_gpu.py"]
# Module: the parts whose peers have something to compile
BENCHMARKS = {"gpu_steps": list(TARGETS), "gpu_latency": [MODEL], "primitives": []}
SANITIZERS = ["memcheck", "racecheck", "synccheck"]
SELF_CHECK = """
import sys, torch
from lit_shift.functional.self_check import faults
sys.exit(", ".join(faults(torch.device(sys.argv[1]))) or None)
"""


class Runner:
    def __init__(self, device: str, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        self.env = {**os.environ, "LIT_SHIFT_TEST_DEVICE": device, "LIT_SHIFT_BACKEND": "native"}
        self.stages: dict[str, dict[str, Any]] = {}

    def run(self, name: str, command: list[str], spare: float = 0, **env: str) -> None:
        """Stops the command `spare` seconds before the deadline."""
        began = time.monotonic()
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=self.env | env,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                status = "failed" if process.wait(self.deadline - spare - began) else "passed"
            except subprocess.TimeoutExpired:
                status = "out of time"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            log.seek(0)
            self.record(name, status, log.read(), time.monotonic() - began)

    def record(self, name: str, status: str, output: str, seconds: float = 0) -> None:
        tail = output[-300 if status == "passed" else -8000 :]
        self.stages[name] = {"status": status, "seconds": round(seconds), "output": tail}
        print(f"{name}: {status}, {seconds:.0f} s" + ("" if status == "passed" else f"\n{tail}"))


def side_by_side(runner: Runner, device: str) -> None:
    python, spare = sys.executable, 120
    self_check = [python, "-c", SELF_CHECK, device]
    jobs: list[tuple[str, list[str], dict[str, str]]] = [
        (suite, [python, "-m", "pytest", "-q", "--tb=short", suite], {}) for suite in SUITES
    ]
    sanitizer = shutil.which("compute-sanitizer", path=os.pathsep.join(_tool_folders()))
    if device == "cpu":
        jobs.append(("self-check, in place of compute-sanitizer", self_check, {}))
    elif sanitizer:
        # Without torch's cache, each tensor is its own allocation, so an overrun is seen.
        options = [sanitizer, "--error-exitcode=1", "--kernel-name", "kns=lit_shift", "--tool"]
        uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        jobs += [(tool, [*options, tool, *self_check], uncached) for tool in SANITIZERS]
    else:
        runner.record("compute-sanitizer", "not run", "it is neither on PATH nor in CUDA_HOME")
    for module, parts in BENCHMARKS.items():
        warm = [python, "-m", f"benchmarks.{module}", "--device", device, "--rounds=2", "--parts"]
        jobs += [(f"compiling for {module} {part}", [*warm, part], {}) for part in parts]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        threads = {"OMP_NUM_THREADS": "1"}
        list(pool.map(lambda job: runner.run(*job[:2], spare, **threads, **job[2]), jobs))


def _tool_folders() -> list[str]:
    return [os.environ.get("PATH", ""), os.environ.get("CUDA_HOME", "/usr/local/cuda") + "/bin"]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seconds", type=float, default=465, help="the limit for all stages")
    args = parser.parse_args()
    runner, out, figures = Runner(args.device, args.seconds), args.out or Path("gpu_check.json"), {}
    wanted = ["--cuda"] if args.device == "cuda" else []
    runner.run("build", [sys.executable, "-m", "lit_shift", "doctor", *wanted])
    if runner.stages["build"]["status"] == "passed":
        side_by_side(runner, args.device)
        with tempfile.TemporaryDirectory() as folder:
            for module in BENCHMARKS:
                path = Path(folder, f"{module}.json")
                options = ["--device", args.device, "--out", str(path)]
                options += ["--rounds=3"] if args.device == "cpu" else []
                runner.run(module, [sys.executable, "-m", f"benchmarks.{module}", *options])
                figures[module] = json.loads(path.read_text()) if path.exists() else None
    out.parent.mkdir(parents=True, exist_ok=True)
    record = {"device": args.device, "stages": runner.stages, "benchmarks": figures}
    out.write_text(json.dumps(record, indent=1) + "\n")
    print(f"The results are in {out}")
    sys.exit(any(stage["status"] != "passed" for stage in runner.stages.values()))


if __name__ == "__main__":
    main()
