"""Everything that needs a GPU, without a network, in stages of at most ten minutes each.

python -m tools.gpu_check --out results.json [--cifar100 CIFAR100_ROOT]

The file is written after each job. `--stage` runs only some stages, and keeps the others' results
in the file. `--device cpu` rehearses on the CPU kernels, with the `benchmarks` extra.

With `--cifar100` there is a last stage, `paper`, which only `--seconds` limits. It trains six
networks for 300 epochs, into the folder paper/ beside the file, and goes on from what is there.
"""

import contextlib
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.common import harness
from benchmarks.gpu import steps as gpu_steps
from lit_shift import __version__

ROOT = Path(__file__).parents[1]
STAGE_SECONDS = 570
PYTHON = sys.executable
GPU_TESTS = sorted(str(file.relative_to(ROOT)) for file in ROOT.glob("tests/cuda/test_gpu*.py"))
SUITES = {
    "ops": ["tests/functional"],
    "models": ["tests/models", "tests/wta", "tests/compiler", *GPU_TESTS],
}
SANITIZERS = ["memcheck", "racecheck", "synccheck"]
COMPARISON = """
import sys, torch
from lit_shift.compiler.comparison import faults
sys.exit(", ".join(faults(torch.device(sys.argv[1]))) or None)
"""
# Stage: its module in this package, and arguments
BENCHMARKS = {part: ["gpu.steps", "--parts", part] for part in gpu_steps.TARGETS}
BENCHMARKS |= {
    "fit_rate": ["gpu.fit", "rate"],
    "latency": ["gpu.latency"],
    "search": ["gpu.search"],
}
BENCHMARKS |= {"primitives": ["inference.primitives"], "paper": ["gpu.fit", "paper"]}
STAGES = ["build", *SUITES, "sanitizer", "fit", *BENCHMARKS]


class Job(NamedTuple):
    name: str
    command: list[str]
    env: dict[str, str] | None = None


class Report:
    """The one file: under "stages" how each job ended, and under "benchmarks" the figures."""

    def __init__(self, path: Path, device: str, resume: bool) -> None:
        self.path, self.lock = path, threading.Lock()
        self.content: dict[str, Any] = {"device": device, "stages": {}, "benchmarks": {}}
        if resume and path.exists():
            try:
                earlier = json.loads(path.read_text())
                self.content = {key: earlier[key] for key in self.content}
            except (ValueError, LookupError, TypeError):
                raise SystemExit(f"{path} is not a file of gpu_check; give another --out") from None
            if earlier["device"] != device:
                raise SystemExit(f"{path} is of --device {earlier['device']}; give another --out")
        self.content["versions"] = {"lit_shift": __version__, "torch": torch.__version__}
        self.content["gpus"] = [
            torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())
        ]
        self.sound = True

    def forget(self, stage: str) -> None:
        jobs = self.content["stages"]
        self.content["stages"] = {n: job for n, job in jobs.items() if job.get("stage") != stage}
        self.content["benchmarks"].pop(stage, None)

    def record(
        self, stage: str, name: str, status: str, output: str = "", seconds: float = 0
    ) -> None:
        tail = output[-1000 if status == "passed" else -8000 :]
        job = {"stage": stage, "status": status, "seconds": round(seconds), "output": tail}
        with self.lock:
            self.content["stages"][name] = job
            self.sound &= status in ("passed", "started")
            harness.write(self.content, self.path)
            if status != "started":
                print(f"{name}: {status}, {seconds:.0f} s\n{tail}".rstrip(), flush=True)

    def add_figures(self, stage: str, path: Path) -> None:
        self.content["benchmarks"][stage] = json.loads(path.read_text()) if path.exists() else None
        harness.write(self.content, self.path)


class Stage:
    def __init__(
        self, name: str, device: str, deadline: float, report: Report, cifar100: Path | None
    ) -> None:
        self.name, self.device, self.report, self.cifar100 = name, device, report, cifar100
        self.deadline = (
            deadline if name == "paper" else min(deadline, time.monotonic() + STAGE_SECONDS)
        )
        self.env = {"LIT_SHIFT_TEST_DEVICE": device, "LIT_SHIFT_BACKEND": "native"}
        self.env |= {"PYTHONUNBUFFERED": "1"}
        self.stopped = threading.Event()

    def run(self) -> None:
        self.report.forget(self.name)
        if self.name == "build":
            wanted = ["--cuda"] if self.device == "cuda" else []
            self._together([Job("build", [PYTHON, "-m", "lit_shift", "doctor", *wanted])])
        elif self.name in SUITES:
            pytest = [PYTHON, "-m", "pytest", "-q", "--tb=short"]
            self._together([Job(suite, [*pytest, suite]) for suite in SUITES[self.name]])
        elif self.name == "sanitizer":
            self._sanitize()
        elif self.name == "fit":
            self._fit()
        else:
            self._benchmark()

    def _sanitize(self) -> None:
        comparison = [PYTHON, "-c", COMPARISON, self.device]
        folders = [os.getenv("PATH", ""), os.getenv("CUDA_HOME", "/usr/local/cuda") + "/bin"]
        if self.device == "cpu":
            self._together([Job("self-check, in place of compute-sanitizer", comparison)])
        elif tool := shutil.which("compute-sanitizer", path=os.pathsep.join(folders)):
            # Without torch's cache, each tensor is its own allocation, so an overrun is seen.
            options = [tool, "--error-exitcode=1", "--kernel-name", "kns=lit_shift", "--tool"]
            uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
            self._together([Job(s, [*options, s, *comparison], uncached) for s in SANITIZERS])
        else:
            why = "it is neither on PATH nor in CUDA_HOME"
            self.report.record(self.name, "compute-sanitizer", "not run", why)

    def _fit(self) -> None:
        """In each precision, and under DDP with one process, which on a GPU uses NCCL."""
        precisions = ["32-true", "bf16-mixed", "16-mixed"][: 3 if self.device == "cuda" else 1]
        trainer = [f"accelerator={self.device}", "devices=1", "max_epochs=2", "limit_val_batches=2"]
        trainer += [f"limit_train_batches={60 if self.device == 'cuda' else 2}"]
        with tempfile.TemporaryDirectory() as folder:
            jobs = []
            for own in (*(f"precision={each}" for each in precisions), "strategy=ddp"):
                options = [*trainer, own, f"default_root_dir={folder}/{len(jobs)}"]
                command = [PYTHON, "-m", "lit_shift", "fit", "--config=demo/glyphs"]
                jobs.append(Job(f"fit, {own}", [*command, *(f"--trainer.{o}" for o in options)]))
            self._together(jobs)

    def _benchmark(self) -> None:
        """A network's peers first compile side by side, into torch's cache."""
        module, *options = BENCHMARKS[self.name]
        command = [PYTHON, "-m", f"benchmarks.{module}", *options, "--device", self.device]
        if module == "gpu.fit" and self.cifar100:
            runs = self.report.path.resolve().with_name("paper")
            command += [f"--data={self.cifar100.resolve()}", f"--runs={runs}"]
        if module == "gpu.steps" and self.name not in gpu_steps.FULL.heads:
            forms = gpu_steps.COMPILED_FORMS if self.device == "cuda" else gpu_steps.FORMS
            warm = [*command, "--compile-only", "--sides"]
            jobs = [Job(f"{self.name}, {form}", [*warm, form]) for form in forms]
            self._together(jobs, most=2)  # at the full size, each takes over 20 GB
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "figures.json")
            command += ["--out", str(path), *(["--rounds=3"] if self.device == "cpu" else [])]
            self._together([Job(self.name, command)])
            self.report.add_figures(self.name, path)

    def _together(self, jobs: list[Job], most: int = 8) -> None:
        env = self.env | ({"OMP_NUM_THREADS": "1"} if len(jobs) > 1 else {})
        with ThreadPoolExecutor(min(os.cpu_count() or 1, most)) as pool:
            try:
                list(pool.map(lambda job: self._run_job(job, env), jobs))
            except KeyboardInterrupt:
                self.stopped.set()
                raise

    def _run_job(self, job: Job, env: dict[str, str]) -> None:
        began = time.monotonic()
        if began > self.deadline or self.stopped.is_set():
            self.report.record(self.name, job.name, "not run", "no time was left")
            return
        self.report.record(self.name, job.name, "started")
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(
                job.command,
                cwd=ROOT,
                env={**os.environ, **env, **(job.env or {})},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            while process.poll() is None and time.monotonic() < self.deadline:
                if self.stopped.wait(0.1):
                    break
            code = process.poll()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            late = "interrupted" if self.stopped.is_set() else "out of time"
            status = late if code is None else "failed" if code else "passed"
            log.seek(0)
            self.report.record(self.name, job.name, status, log.read(), time.monotonic() - began)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--stage", nargs="+", choices=STAGES, help="by default, all")
    parser.add_argument("--seconds", type=float, default=math.inf, help="the limit for all stages")
    parser.add_argument("--cifar100", type=Path, help="as for CIFAR100DataModule")
    args = parser.parse_args()
    if "paper" in (args.stage or ()) and not args.cifar100:
        parser.error("the stage paper needs --cifar100")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --device cpu rehearses without one")
    deadline = time.monotonic() + args.seconds
    report = Report(args.out or Path("gpu_check.json"), args.device, resume=bool(args.stage))
    chosen = args.stage or [name for name in STAGES if name != "paper" or args.cifar100]
    for name in (name for name in STAGES if name in chosen):
        Stage(name, args.device, deadline, report, args.cifar100).run()
        if name == "build" and not report.sound:
            break
    print(f"The results are in {report.path}")
    sys.exit(not report.sound)


if __name__ == "__main__":
    main()
