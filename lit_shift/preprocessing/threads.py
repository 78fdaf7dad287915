"""Threads that each keep to one core, so that they can decode and compute side by side."""

import ctypes
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import torch


def _keep_to_one_core() -> None:
    """OpenMP's setting is this thread's own. torch's would reach threads that start later."""
    torch.get_num_threads()  # a thread's first such call applies torch's setting
    with suppress(AttributeError, OSError, TypeError):  # a torch without OpenMP shares one pool
        ctypes.CDLL(None).omp_set_num_threads(1)


@contextmanager
def thread_pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    """On leaving, what has not begun is dropped."""
    pool = ThreadPoolExecutor(threads, "lit_shift", _keep_to_one_core)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def on_threads(function: Callable[[Any], Any], items: Iterable[Any], threads: int) -> Iterator[Any]:
    """`map`, which works a few items ahead."""
    waiting: deque[Future] = deque()
    with thread_pool(threads) as pool:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
