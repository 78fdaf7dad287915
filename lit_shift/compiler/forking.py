"""Lets a forked process go on with the optimized models that it inherits.

A child has only the thread that forked. It would wait for ever for a lock that another thread held,
and GNU OpenMP would wait for the workers of torch's pool. So a fork first lets the calls that hold
a lock finish, and ends the forking thread's workers; each process starts new ones when it needs
them. None of this happens in a process that has no optimized model.
"""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from functools import cache

import torch

from lit_shift._torch_private import EXTENSION_FILE

_OMP_PAUSE_SOFT = 1


class ForkGuard:
    """A `lock` that no other thread holds at a fork, and whether this process `inherited` it."""

    def __init__(self) -> None:
        self.lock, self.inherited = threading.RLock(), False
        with _guards.lock:
            _guards.alive.add(self)


@cache
def _omp_pause() -> Callable[[int], int] | None:
    """A symbol is looked for in a library's dependencies too, so this is torch's own OpenMP."""
    return getattr(ctypes.CDLL(EXTENSION_FILE), "omp_pause_resource_all", None)


class _Guards:
    def __init__(self) -> None:
        self.alive: weakref.WeakSet[ForkGuard] = weakref.WeakSet()
        self.held: list[ForkGuard] = []
        self.lock, self.workers_remain = threading.RLock(), False

    def before_fork(self) -> None:
        self.lock.acquire()
        for guard in list(self.alive):
            guard.lock.acquire()
            self.held.append(guard)
        if self.held:
            pause = _omp_pause()
            self.workers_remain = pause is None or pause(_OMP_PAUSE_SOFT) != 0

    def in_parent(self) -> None:
        while self.held:
            self.held.pop().lock.release()
        self.lock.release()

    def in_child(self) -> None:
        if self.held and self.workers_remain:  # one thread needs no workers
            torch.set_num_threads(1)
        for guard in self.alive:
            guard.lock, guard.inherited = threading.RLock(), True
        self.lock, self.held = threading.RLock(), []


_guards = _Guards()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_guards.before_fork,
        after_in_parent=_guards.in_parent,
        after_in_child=_guards.in_child,
    )
