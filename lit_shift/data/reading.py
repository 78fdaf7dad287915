"""One pass over a split, on worker processes or on threads."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from lit_shift._errors import InputError
from lit_shift.data.torch_loader import RaisingLoader
from lit_shift.preprocessing.threads import on_threads

CHUNK, THREAD_CHUNK = 32, 16
# Processes take long to start and to hand their results back, but threads share Python's lock.
PROCESSES_FROM, MOST_THREADS = 256, 4  # samples, and workers


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def share_of_cores(processes: int) -> int:
    """`srun` may have confined each of a node's processes to its share already."""
    on_node = int(os.environ.get("SLURM_CPUS_ON_NODE") or cores())
    return max(min(cores(), on_node // processes), 1)


class _Caught(Dataset):
    def __init__(self, read: Callable[[Tensor], Any]) -> None:
        self.read = read

    def __getitem__(self, indices: range) -> Any:
        try:
            return self.read(torch.tensor(indices))
        except InputError as error:
            return error


def chunks(
    read: Callable[[Tensor], Any], end: int, workers: int, begin: int = 0, threaded: bool = False
) -> Iterator[Any]:
    """`read(indices)` for each chunk of [begin, end), in order. Small jobs are `threaded` too."""
    is_small = end - begin < PROCESSES_FROM or workers <= MOST_THREADS
    if workers and begin < end and (threaded or is_small):
        return on_threads(read, torch.arange(begin, end).split(THREAD_CHUNK), workers)
    ranges = [range(first, min(first + CHUNK, end)) for first in range(begin, end, CHUNK)]
    options: dict[str, Any] = {"sampler": ranges, "generator": torch.Generator()}
    return iter(RaisingLoader(_Caught(read), None, num_workers=workers, **options))
