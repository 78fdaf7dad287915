"""Finds the CUDA toolkit, and the architectures to compile for."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import torch

OLDEST = (7, 5)  # a T4: the first with ldmatrix and int8 tensor cores
WITHOUT_A_GPU = [(7, 5), (8, 0), (9, 0)]


def architectures() -> list[tuple[int, int]]:
    """Those of TORCH_CUDA_ARCH_LIST, or else of the visible GPUs."""
    if torch.version.cuda is None:
        raise OSError("this build of torch has no CUDA")
    seen = [torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())]
    if seen and min(seen) < OLDEST:
        raise OSError("they need compute capability 7.5, and a GPU has {}.{}".format(*min(seen)))
    listed = re.findall(r"(\d+)\.(\d)", os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    wanted = [own for major, minor in listed if (own := (int(major), int(minor))) >= OLDEST]
    return sorted(set(wanted or seen or WITHOUT_A_GPU))


def flags() -> tuple[str, ...]:
    """Code for each architecture, and the newest one's PTX for later GPUs."""
    names = [f"{major}{minor}" for major, minor in architectures()]
    codes = [f"-gencode=arch=compute_{name},code=sm_{name}" for name in names]
    return (
        "-std=c++20",
        "-O3",
        *codes,
        f"-gencode=arch=compute_{names[-1]},code=compute_{names[-1]}",
    )


def _is_toolkit(folder: Path) -> bool:
    headers = [folder / "include", *folder.glob("targets/*/include")]
    return (folder / "bin/nvcc").is_file() and any(
        (h / "cuda_runtime.h").is_file() for h in headers
    )


def home(guess: str | None) -> str:
    """torch's guess is wrong where the nvcc on PATH is a wrapper, so then nvcc itself is asked."""
    if guess and _is_toolkit(Path(guess)):
        return guess
    if nvcc := shutil.which("nvcc"):
        steps = subprocess.run([nvcc, "--dryrun", "any.cu"], capture_output=True, text=True).stderr
        for folder in re.findall(r"^#\$ _HERE_=(.*)$", steps, re.MULTILINE):
            if _is_toolkit(Path(folder).parent):
                return str(Path(folder).parent)
    found = f"{guess} lacks bin/nvcc or cuda_runtime.h" if guess else "nvcc is not on PATH"
    raise OSError(f"no CUDA toolkit: {found}. Install one of torch's version, or set CUDA_HOME.")
