"""Trains a very wide head on one process and on several, and measures memory, traffic and time.

python -m benchmarks.head.sharded

Each process has one thread. The data is random, the batch is shared out, and the optimizer is
`HashedSGD` without momentum. Memory is each process's peak resident size. Traffic is what crosses
the loopback interface, so it needs Linux, and a machine that is otherwise quiet.
"""

import resource
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.common import harness
from lit_shift import HashedSGD, WTAHashHead, native, shard_head


def loopback_bytes() -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.split()[0] == "lo:")


def train(rank: int, processes: int, classes: int, args: Any, folder: Path, results: Any) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=processes)
    torch.manual_seed(0)
    head = WTAHashHead(args.width, classes, device="meta" if processes > 1 else "cpu")
    head = shard_head(head) if processes > 1 else head
    optimizer, generator = HashedSGD(head, lr=1.0), torch.Generator().manual_seed(0)
    x = torch.randn(args.batch, args.width, generator=generator).chunk(processes)[rank]
    labels = torch.randint(classes, (args.batch,), generator=generator).chunk(processes)[rank]
    seconds, losses = [], []
    dist.barrier()
    before = loopback_bytes()
    for _ in range(args.steps):
        began = time.perf_counter()
        loss = head.loss(x.clone().requires_grad_(), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - began)
        losses.append(round(loss.item(), 2))
    dist.barrier()
    results.put(
        {
            "peak_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2),
            "mb_per_step": round((loopback_bytes() - before) / args.steps / 1e6, 3),
            "first_step_s": round(seconds[0], 3),  # which hashes every row
            "later_step_s": round(statistics.median(seconds[1:]), 3),
            "losses": losses,
        }
    )


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--classes", nargs="*", type=int, default=[100_000, 1_000_000, 10_000_000])
    parser.add_argument("--processes", nargs="*", type=int, default=[1, 2])
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    native.available("cpu", None)
    runs, results = [], torch.multiprocessing.get_context("fork").SimpleQueue()
    for classes in args.classes:
        for processes in args.processes:
            with tempfile.TemporaryDirectory() as folder:
                shared = processes, classes, args, Path(folder), results
                torch.multiprocessing.start_processes(train, shared, processes, start_method="fork")
            runs.append(
                {"classes": classes, "processes": [results.get() for _ in range(processes)]}
            )
            print(runs[-1], flush=True)
    harness.save({"width": args.width, "batch": args.batch, "runs": runs}, args.out)


if __name__ == "__main__":
    main()
