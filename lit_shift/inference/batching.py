"""Groups samples into batches, and shares the work on image files among threads."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lit_shift.preprocessing.threads import thread_pool

Result = TypeVar("Result")


class Sample(NamedTuple):
    source: Any
    decoded: Callable[[], Any]  # which raises the decoder's error


def _grouped(sources: Iterator[Any], size: int) -> Iterator[list[Any]]:
    for _, run in itertools.groupby(sources, lambda x: isinstance(x, Tensor) and x.shape):
        while batch := list(itertools.islice(run, size)):
            yield batch


def map_batches(
    compute: Callable[[list[Sample]], Result],
    decode: Callable[[Any], Any],
    sources: Iterator[Any],
    size: int,
    may_split: bool,
) -> Iterator[Result]:
    """`compute` of each batch, which holds images, or tensors of one shape.

    A batch of files is begun before the one ahead of it is given out. Threads decode it; and if it
    `may_split`, each also computes its own part, so that none waits for another. A caller's own
    images are read in the caller's thread and in their turn, because it may close or reuse them.
    """
    threads = torch.get_num_threads()
    held: list[Callable[[], Result]] = []
    with thread_pool(threads) as pool:
        for batch in _grouped(sources, size):
            count, samples = len(batch), [Sample(s, partial(decode, s)) for s in batch]
            are_files = min(threads, count) > 1 and all(isinstance(s, Path) for s in batch)
            begun: list[Callable[[], Result]] = [partial(compute, samples)]
            if are_files and may_split and count >= threads:
                ends = itertools.pairwise(count * part // threads for part in range(threads + 1))
                begun = [pool.submit(compute, samples[first:end]).result for first, end in ends]
            elif are_files:
                begun = [
                    partial(compute, [Sample(s, pool.submit(decode, s).result) for s in batch])
                ]
            due, held = (held, begun) if are_files else (held + begun, [])
            yield from (finish() for finish in due)
        yield from (finish() for finish in held)
