"""The part of `torch.cuda` that `replay/graph.py` uses, played on the CPU.

As on a GPU, a capture computes nothing, and its graph keeps the operators with their memory and
their Python numbers. A replay runs no Python of the step's. A read on the host breaks a capture,
which then leaves the stream, the generator and the allocator as the worst torch release does.
"""

import inspect
import warnings
from contextlib import ExitStack, contextmanager
from functools import wraps

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lit_shift.training.replay import graph

aten = torch.ops.aten
READS = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select}


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


class _WarnOfWaits(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in READS:
            warnings.warn(graph.WAIT, stacklevel=1)
        return func(*args, **(kwargs or {}))


class _Recording(TorchDispatchMode):
    """Runs each operator for the shapes of its results, which `undo` then erases."""

    def __init__(self):
        super().__init__()
        self.calls, self.made, self.found, self.is_broken = [], {}, {}, False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in READS:
            self.is_broken = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        # Aliases, which keep their memory whatever is later assigned to a tensor's `data`.
        given = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}))
        for tensor in _tensors(given):
            if (address := _address(tensor)) not in self.made and address not in self.found:
                self.found[address] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        out = func(*args, **(kwargs or {}))
        old = {*map(_address, _tensors(given))}
        new = {i: t.detach() for i, t in enumerate(_tensors(out)) if _address(t) not in old}
        self.made |= {_address(tensor): tensor.untyped_storage() for tensor in new.values()}
        if not (func.is_view or torch.Tag.inplace_view in func.tags):
            self.calls.append((func, *given, new))
        return out

    def undo(self):
        for storage, before in self.found.values():
            storage.copy_(before)
        for storage in self.made.values():
            storage.fill_(255)  # NaN


class PretendGraph:
    calls = None

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for func, args, kwargs, new in self.calls:
                results = _tensors(func(*args, **kwargs))
                for index, place in new.items():
                    place.copy_(results[index])


class _Generator:
    is_capturing = False

    def clone_state(self):
        return _Generator()

    def graphsafe_set_state(self, other):
        self.is_capturing = other.is_capturing


def _as_torchs(method):
    """It takes only calls that the real one would."""
    real = inspect.signature(getattr(torch.cuda, method.__name__))

    @wraps(method)
    def checked(self, *args, **kwargs):
        real.bind(*args, **kwargs)
        return method(self, *args, **kwargs)

    return checked


class PretendCuda:
    CUDAGraph = PretendGraph

    def __init__(self):
        self.default_generators = {None: _Generator()}
        self.current, self.open_pools, self.mode = "default", set(), 0
        self.captures, self.held, self.sees_waits, self.modes = 0, 1, True, ExitStack()

    def is_sound(self):
        is_capturing = self.open_pools or self.default_generators[None].is_capturing
        return self.current == "default" and not (self.mode or is_capturing)

    def stop_allocating_to(self, pool, device):
        self.open_pools.discard(pool)

    @_as_torchs
    def Stream(self, device):
        return "side"

    @_as_torchs
    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    @_as_torchs
    @contextmanager
    def graph(self, cuda_graph, pool, stream, capture_error_mode):
        before, self.current, generator = self.current, stream, self.default_generators[None]
        self.captures, generator.is_capturing = self.captures + 1, True
        self.open_pools.add(pool)
        recording = _Recording()
        try:
            with torch.random.fork_rng([]), recording:
                yield
        finally:
            recording.undo()
            if not recording.is_broken:
                cuda_graph.calls, self.current = recording.calls, before
                generator.is_capturing = False
                self.open_pools.remove(pool)

    @_as_torchs
    def graph_pool_handle(self):
        return object()

    @_as_torchs
    def get_sync_debug_mode(self):
        return self.mode

    @_as_torchs
    def set_sync_debug_mode(self, mode):
        self.modes.close()
        self.mode = mode
        if mode == "warn" and self.sees_waits:  # torch's does not see them all
            self.modes.enter_context(_WarnOfWaits())

    @_as_torchs
    def memory_reserved(self, device):
        return self.held

    @_as_torchs
    def mem_get_info(self, device):
        return 100 - self.held, 100

    @_as_torchs
    def get_per_process_memory_fraction(self, device):
        return 1.0

    @_as_torchs
    def synchronize(self, device):
        pass

    @_as_torchs
    def empty_cache(self):
        assert not self.open_pools


def install(monkeypatch):
    cuda = PretendCuda()
    monkeypatch.setattr(graph, "cuda", cuda)
    monkeypatch.setattr(graph, "DEVICE", "cpu")
    monkeypatch.setattr(graph, "stop_allocating_to", cuda.stop_allocating_to)
    monkeypatch.setattr(graph.gc, "collect", int)  # which outlasts these runs
    return cuda
