"""Gives activation checkpointing the classes that the first forward pass had.

A recomputed pass that drew anew would hand each class the gradient of another.
"""

import weakref
from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from lit_shift.wta.losses.active import Choice

# Reentrant checkpointing builds no graph at first, so this many draws are kept without one.
MAX_DRAWS_WITHOUT_GRAPH = 16
_TRACKER = ModuleTracker()


def is_recomputing() -> bool:
    """A forward pass inside the backward pass is activation checkpointing's."""
    return _TRACKER.is_bw


def _fingerprint(x: Tensor) -> Tensor:
    return x.detach()[:, :: max(x.size(1) // 16, 1)].sum(1, dtype=torch.float32)


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else torch.equal(a, b)


@dataclass(eq=False)
class _Draw:
    fingerprint: Tensor
    forced: Tensor | None
    is_own: bool
    choice: Choice


class Replay:
    """A draw lives as long as the graph of its logits, which holds its classes anyway."""

    def __init__(self) -> None:
        self.draws: weakref.WeakValueDictionary[int, _Draw] = weakref.WeakValueDictionary()
        self.without_graph: deque[_Draw] = deque(maxlen=MAX_DRAWS_WITHOUT_GRAPH)
        self.recorded = 0

    def record(
        self, x: Tensor, forced: Tensor | None, is_own: bool, logits: Tensor, choice: Choice
    ) -> None:
        draw = self.draws[self.recorded] = _Draw(_fingerprint(x), forced, is_own, choice)
        self.recorded += 1
        if logits.grad_fn is None:
            self.without_graph.append(draw)
        else:
            logits.grad_fn.metadata["draw"] = draw  # type: ignore[index]

    def find(self, x: Tensor, forced: Tensor | None, is_own: bool) -> Choice | None:
        """The classes of the latest pass with these labels and features."""
        fingerprint = _fingerprint(x).nan_to_num_(0, 0, 0)
        for draw in reversed(list(self.draws.values())):
            if (len(draw.fingerprint), draw.is_own) == (len(x), is_own) and _same(
                draw.forced, forced
            ):
                distance = (draw.fingerprint.nan_to_num(0, 0, 0) - fingerprint).norm()
                if distance <= 1e-3 * fingerprint.norm():
                    return draw.choice
        if is_own:
            raise RuntimeError(
                "activation checkpointing has called the hashed head again, but not with the "
                f"features of one of its last {MAX_DRAWS_WITHOUT_GRAPH} calls. Pass "
                "use_reentrant=False and keep preserve_rng_state, or leave the head outside the "
                "checkpoint."
            )
        return None
