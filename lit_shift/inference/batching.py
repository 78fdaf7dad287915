"""Groups samples into batches, and decodes image files on threads while the network runs."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Sample(NamedTuple):
    source: Any
    decoded: Callable[[], Any]  # which raises the decoder's error


def _grouped(sources: Iterator[Any], size: int) -> Iterator[list[Any]]:
    for _, run in itertools.groupby(sources, lambda x: isinstance(x, Tensor) and x.shape):
        while batch := list(itertools.islice(run, size)):
            yield batch


def batches(
    sources: Iterator[Any], size: int, decode: Callable[[Any], Any]
) -> Iterator[list[Sample]]:
    """Each holds images, or tensors of one shape.

    A batch of files is begun before the one ahead of it is given out. A caller's own images are
    read in the caller's thread and in their turn, because it may close or reuse them.
    """
    threads = torch.get_num_threads()
    pool, held = ThreadPoolExecutor(threads), None
    try:
        for batch in _grouped(sources, size):
            are_files = min(threads, len(batch)) > 1 and all(isinstance(s, Path) for s in batch)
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
        pool.shutdown(cancel_futures=True)
