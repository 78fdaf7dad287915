"""Times calls on the device that runs them, and never waits for it."""

import time
from collections import deque
from typing import Any, Generic, TypeVar

import torch

Note = TypeVar("Note")


class Stopwatch(Generic[Note]):
    """By the host's clock. Threads may share it."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device
        self.laps: deque[tuple[Note, Any, Any]] = deque()

    def mark(self) -> Any:
        return time.perf_counter()

    def _seconds(self, start: Any, end: Any) -> float | None:
        return end - start

    def stop(self, note: Note, start: Any) -> None:
        self.laps.append((note, start, self.mark()))

    def finished(self) -> tuple[Note, float] | None:
        """The note and the seconds of the oldest call that was not yet given, if it is over."""
        try:
            note, start, end = lap = self.laps.popleft()
        except IndexError:  # another thread has taken it
            return None
        if (seconds := self._seconds(start, end)) is None:
            self.laps.appendleft(lap)
            return None
        return note, seconds

    def settled_time(self) -> float:
        """For work that is worth a wait: the host's time, once the device has caught up."""
        return time.perf_counter()


class GpuStopwatch(Stopwatch[Note]):
    """By events in the current stream.

    So a call's time leaves out the work that was queued before it, and includes its own to the end,
    with the time for which the GPU stood idle in it.
    """

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def _seconds(self, start: Any, end: Any) -> float | None:
        return start.elapsed_time(end) / 1e3 if end.query() else None

    def settled_time(self) -> float:
        torch.cuda.synchronize(self.device)
        return time.perf_counter()


def stopwatch_for(device: torch.device) -> Stopwatch:
    return GpuStopwatch(device) if device.type == "cuda" else Stopwatch()
