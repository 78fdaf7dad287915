"""Groups samples into batches, and decodes image files on threads while the network runs."""

import itertools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Reading a smaller file is mostly Python, in which threads would only hinder each other.
SMALL_FILE_BYTES = 32_000


class Sample(NamedTuple):
    source: Any
    decoded: Callable[[], Any]  # which raises the decoder's error


def _grouped(sources: Iterator[Any], size: int) -> Iterator[list[Any]]:
    for _, run in itertools.groupby(sources, lambda x: isinstance(x, Tensor) and x.shape):
        while batch := list(itertools.islice(run, size)):
            yield batch


def _is_small(path: Path) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) < SMALL_FILE_BYTES


def batches(
    sources: Iterator[Any], size: int, decode: Callable[[Any], Any]
) -> Iterator[list[Sample]]:
    """Each holds images, or tensors of one shape.

    A batch of files is begun before the one ahead of it is given out. A caller's own images are
    read in the caller's thread and in their turn, because it may close or reuse them.
    """
    threads = torch.get_num_threads()
    one, several, held = ThreadPoolExecutor(1), ThreadPoolExecutor(threads), None
    try:
        for batch in _grouped(sources, size):
            are_files = min(threads, len(batch)) > 1 and all(isinstance(s, Path) for s in batch)
            pool = one if are_files and all(map(_is_small, batch)) else several
            begun = [
                Sample(s, pool.submit(decode, s).result if are_files else partial(decode, s))
                for s in batch
            ]
            if held:
                yield held
            held = begun if are_files else None
            if not are_files:
                yield begun
        if held:
            yield held
    finally:
        for pool in (one, several):
            pool.shutdown(cancel_futures=True)
