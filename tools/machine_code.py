"""Reads nvcc's machine code for the kernels that the GPU benchmarks launch. It needs no GPU.

python -m tools.machine_code

For each kernel it gives the launches in a step; the threads, registers and shared memory of a
block; and the share of a multiprocessor's warps that these let be resident. For the main loop it
gives the instructions listed. The rest is of the loop's fast path, which leaves out arms for ragged
edges: its instructions, and those on tensor cores (MMA); for each of those, the instructions and
the bytes that a warp loads from global memory, from shared memory, and through generic addresses,
which may be of either; and the mean bytes of one thread's global load. Nothing is run, so a
predicated instruction always counts, and an inner loop counts once. The path includes arms that
some turns skip, such as a GEMM's stores, and leaves out the loads of a strided source.
"""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils import cpp_extension

from benchmarks.common import harness
from lit_shift.native import toolkit
from tools import launches, sass

HERE = Path(__file__).parent


class Gpu(NamedTuple):
    """The limits are those of one multiprocessor."""

    name: str
    multiprocessors: int
    warps: int
    blocks: int
    shared_bytes: int
    reserved_bytes: int  # of shared memory, for each block
    shared_unit: int


GPUS = {
    75: Gpu("T4", 40, 32, 16, 64 << 10, 0, 256),
    80: Gpu("A100", 108, 64, 32, 164 << 10, 1 << 10, 128),
    90: Gpu("H100", 132, 64, 32, 228 << 10, 1 << 10, 128),
}
# Key: its heading
COLUMNS = {
    "launches": "launches",
    "threads": "threads",
    "registers": "registers",
    "shared_bytes": "shared",
    "occupancy": "occupancy",
    "loop_instructions": "loop",
    "path_instructions": "path",
    "path_mma": "MMA",
    "instructions_per_mma": "instr/MMA",
    "global_bytes_per_mma": "global/MMA",
    "shared_bytes_per_mma": "shared/MMA",
    "generic_bytes_per_mma": "generic/MMA",
    "bytes_per_global_load": "B/load",
}


def occupancy(gpu: Gpu, threads: int, registers: int, shared_bytes: int) -> float:
    """Each quarter of a multiprocessor has 16,384 registers, and a warp takes them in 256s."""
    warps = -(-threads // sass.WARP)
    by_registers = 4 * (16384 // (-(-registers * sass.WARP // 256) * 256))
    units = max(-(-(shared_bytes + gpu.reserved_bytes) // gpu.shared_unit), 1)
    by_shared = gpu.shared_bytes // gpu.shared_unit // units
    return min(min(gpu.warps, by_registers) // warps, by_shared, gpu.blocks) * warps / gpu.warps


def loop_figures(kernel: sass.Kernel) -> dict[str, float]:
    if not (loop := kernel.main_loop()):
        return {}
    path = kernel.fast_path(loop)
    products = sum(own.on_tensor_cores for own in path)
    loads = {s: [own.bytes_per_thread for own in path if own.loads_from == s] for s in sass.SPACES}
    figures: dict[str, float] = {"loop_instructions": len(loop.body)}
    figures |= {"path_instructions": len(path), "path_mma": products}
    if products:
        figures["instructions_per_mma"] = round(len(path) / products, 1)
        for space, widths in loads.items():
            figures[f"{space}_bytes_per_mma"] = round(sass.WARP * sum(widths) / products)
    if loads["global"]:
        figures["bytes_per_global_load"] = round(statistics.mean(loads["global"]), 1)
    return figures


def build_recorder(folder: Path) -> Path:
    home = Path(toolkit.home(cpp_extension.CUDA_HOME))
    headers = [f"-I{path}" for path in (home / "include", *home.glob("targets/*/include"))]
    compiler = cpp_extension.get_cxx_compiler().split()
    command = [*compiler, "-shared", "-fPIC", *headers, HERE / "launches.cpp"]
    subprocess.run([*command, "-o", folder / "launches.so"], check=True)
    return folder / "launches.so"


@functools.cache
def _kernels(library: Path, architecture: int) -> dict[str, sass.Kernel]:
    return {own.name: own for own in sass.read(library, architecture)}


def rows_for(work: str, checkout: Path, architecture: int, recorder: Path) -> list[dict[str, Any]]:
    """A row for each kernel. Where its launches differ, it has the most shared memory of any."""
    gpu, record = GPUS[architecture], recorder.with_name("launches.txt")
    env = {"TORCH_CUDA_ARCH_LIST": str(architecture / 10), **os.environ}
    env |= {"PYTHONPATH": str(checkout), "LD_PRELOAD": str(recorder)}
    env |= {"CUDA_VISIBLE_DEVICES": "", "LIT_SHIFT_BACKEND": "native"}
    limits = (gpu.multiprocessors, architecture, gpu.shared_bytes - gpu.reserved_bytes)
    command = [sys.executable, HERE / "launches.py", work, record, *map(str, limits)]
    library = subprocess.check_output(command, env=env, text=True).splitlines()[-1]
    kernels = _kernels(Path(library), architecture)
    if not kernels:
        raise SystemExit(f"TORCH_CUDA_ARCH_LIST lacks {architecture / 10}")
    made, rows = [line.split() for line in record.read_text().splitlines()], []
    for name, count in Counter(launch[0] for launch in made).most_common():
        kernel = kernels[name]
        dynamic, threads = max((int(own[3]), int(own[2])) for own in made if own[0] == name)
        # From sm_90, the static size includes what the system reserves.
        shared = dynamic + max(kernel.shared_bytes - gpu.reserved_bytes * (architecture >= 90), 0)
        row = {"kernel": sass.readable(name), "launches": count, "threads": threads}
        row |= {"registers": kernel.registers, "shared_bytes": shared}
        row |= {"occupancy": round(occupancy(gpu, threads, kernel.registers, shared), 2)}
        row |= {"local_memory": kernel.uses_local_memory(), **loop_figures(kernel)}
        rows.append(row)
    return rows


def print_table(rows: list[dict[str, Any]]) -> None:
    print(*(f"{heading:>6}" for heading in COLUMNS.values()), " kernel")
    for row in rows:
        cells = [f"{row.get(key, '-'):>{max(len(name), 6)}}" for key, name in COLUMNS.items()]
        print(*cells, "", row["kernel"] + " USES LOCAL MEMORY" * row["local_memory"], flush=True)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--checkout", type=Path, default=HERE.parent, help="whose ops/ to read")
    parser.add_argument("--architecture", type=int, choices=list(GPUS), default=90)
    parser.add_argument(
        "--parts", nargs="+", choices=list(launches.WORK), default=list(launches.WORK)
    )
    args = parser.parse_args()
    if not (args.checkout / "ops/cuda").is_dir():
        parser.error(f"{args.checkout} has no ops/cuda/; give the root of a checkout")
    gpu, results = GPUS[args.architecture], {}
    with tempfile.TemporaryDirectory() as folder:
        recorder = build_recorder(Path(folder))
        for part in args.parts:
            rows = results[part] = rows_for(
                part, args.checkout.resolve(), args.architecture, recorder
            )
            total = sum(row["launches"] for row in rows)
            print(f"\n{part} on sm_{args.architecture} ({gpu.name}): {total} launches")
            print_table(rows)
    harness.write({"architecture": args.architecture, "kernels": results}, args.out)


if __name__ == "__main__":
    main()
