"""Compares a CUDA build with the reference in a child process.

One bad access ruins a process's CUDA context for good, and a kernel that hangs cannot be stopped,
so a build that may be wrong must not run in the user's.
"""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch

# Each names the ops that are wrong on a device. They come from the layers that have the references.
CHECKS: list[Callable[[torch.device], list[str]]] = []
SECONDS = 180
VERDICT = "lit_shift's faults: "
# The child sees the parent's packages, and this very lit_shift even if the path now has another.
IMPORT = """
import sys
root, library, device, *sys.path = sys.argv[1:]
from importlib import machinery, util
spec = machinery.PathFinder.find_spec("lit_shift", [root])
sys.modules["lit_shift"] = util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["lit_shift"])
"""
COMPARE = """
import json, pathlib, torch
from lit_shift.native import backend, first_use
device = torch.device(device)
if device.type == "cuda":
    torch.cuda.set_device(device)
backend.use_cuda_library(device.type, pathlib.Path(library))
found = [fault for check in first_use.CHECKS for fault in check(device)]
print(f"\\n{first_use.VERDICT}{json.dumps(found)}", flush=True)
"""


def faults(library: Path, device: torch.device) -> list[str]:
    """The ops that are wrong on this device. Raises RuntimeError if the child gives no answer."""
    if not sys.executable or getattr(sys, "frozen", False):
        raise RuntimeError("this program has no Python interpreter to run the check in")
    arguments = [Path(__file__).resolve().parents[2], library, device, *sys.path]
    child = subprocess.Popen(
        [sys.executable, "-c", IMPORT + COMPARE, *map(str, arguments)],
        env={**os.environ, "LIT_SHIFT_BACKEND": "native", "OMP_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    )
    try:
        out, errors = child.communicate(timeout=SECONDS)
    except subprocess.TimeoutExpired:
        raise RuntimeError(f"the check did not end within {SECONDS} s") from None
    finally:
        child.kill()
        # A process that is stuck in the driver may outlast even that.
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=5)
    for line in out.splitlines():
        if line.startswith(VERDICT):
            return json.loads(line.removeprefix(VERDICT))
    status = child.returncode
    how = f"by signal {-status}" if status < 0 else f"with status {status}"
    raise RuntimeError(f"the check ended {how}:\n{errors[-2000:].strip()}")
