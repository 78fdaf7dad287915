"""A CUDA graph whose failed capture leaves the process fit to go on."""

import gc
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import cuda

from lit_shift._torch_private import stop_allocating_to

DEVICE = "cuda"
# A graph keeps a step's memory to itself, beside that of eager steps, validation and the trial.
MOST_MEMORY = 0.2  # of what the process could have
WAIT = "called a synchronizing CUDA operation"  # torch's warning

Result = TypeVar("Result")

# An allocator may still refer to these: https://github.com/pytorch/pytorch/pull/180395
_failed: list[object] = []


class CaptureError(RuntimeError):
    """The step does something that a graph cannot repeat."""


def has_room(device: torch.device) -> bool:
    """After eager steps, whose memory torch still holds."""
    held = cuda.memory_reserved(device)
    free, total = cuda.mem_get_info(device)
    allowed = total * cuda.get_per_process_memory_fraction(device)
    return held <= MOST_MEMORY * min(held + free, allowed)


class Graph:
    def __init__(self, device: torch.device) -> None:
        self.device, self.stream, self.graph = device, cuda.Stream(device), cuda.CUDAGraph()

    def rehearse(self, step: Callable[[], object]) -> None:
        """Runs it on the stream that will capture it, for which libraries allocate on first use.

        A wait for the device would break a capture, so it is found here. torch's mode for that
        covers every thread, and therefore only warns.
        """
        gc.collect()  # an earlier step's autograd nodes would tie this one to the default stream
        cuda.synchronize(self.device)
        mode = cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as seen, cuda.stream(self.stream):
            warnings.simplefilter("always")
            cuda.set_sync_debug_mode("warn")
            try:
                step()
            finally:
                cuda.set_sync_debug_mode(mode)
                cuda.synchronize(self.device)
        if any(WAIT in str(warning.message) for warning in seen):
            raise CaptureError("the step waits for the GPU")

    def capture(self, step: Callable[[], Result]) -> Result:
        """Computes nothing. Each replay fills the tensors that `step` returns."""
        generator, pool = cuda.default_generators[self.device.index], cuda.graph_pool_handle()
        spare = generator.clone_state()
        # Other threads, such as a loader's that pins memory, may go on calling CUDA.
        capturing = cuda.graph(self.graph, pool, self.stream, capture_error_mode="thread_local")
        try:
            # If a capture breaks, torch stays on its stream, and some releases leave the generator
            # and the allocator capturing.
            with cuda.stream(self.stream), capturing:
                return step()
        except BaseException:
            _failed.append(self.graph)
            generator.graphsafe_set_state(spare)
            stop_allocating_to(pool, self.device)
            raise

    def replay(self) -> None:
        """On the current stream."""
        self.graph.replay()


def free_memory(device: torch.device) -> None:
    """That of graphs which have been dropped, so that `has_room` does not count it."""
    cuda.synchronize(device)
    cuda.empty_cache()
