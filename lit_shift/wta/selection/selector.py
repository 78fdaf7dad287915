"""Chooses a training step's classes, and computes their logits."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lit_shift.wta.layer import Layer
from lit_shift.wta.losses.active import ActiveLogits
from lit_shift.wta.selection.index import TrainingIndex, key_of
from lit_shift.wta.selection.replay import Replay, is_recomputing
from lit_shift.wta.settings import Settings

if TYPE_CHECKING:
    from lit_shift.wta.head import WTAHashHead

StepHook = Callable[[Layer, Tensor, ActiveLogits], None]


class Selector:
    """What a head keeps from one training step to the next. The index is built when needed."""

    def __init__(self, settings: Settings, samples_seen: int) -> None:
        self.settings, self.samples_seen, self.replay = settings, samples_seen, Replay()
        self.index: TrainingIndex | None = None
        self.hooks: dict[int, StepHook] = OrderedDict()
        self.optimizer: Callable[[], Any] = lambda: None
        self.grad_read_error, self.has_warned = "", False

    def attach(self, optimizer: torch.optim.Optimizer, grad_read_error: str) -> None:
        """While this `HashedOptimizer` lives, a hashed call keeps its gradient as factors."""
        self.optimizer, self.grad_read_error = weakref.ref(optimizer), grad_read_error

    def register_hook(self, hook: StepHook) -> RemovableHandle:
        """`hook(layer, features, active)` sees each hashed training call, detached, as rows."""
        handle = RemovableHandle(self.hooks)
        self.hooks[handle.id] = hook
        return handle

    def index_for(self, layer: Layer) -> TrainingIndex:
        parameters = layer.detached()
        if not self.index or self.index.key != key_of(*parameters):
            self.index = TrainingIndex(self.settings, *parameters, layer.product.unit_rows)
        return self.index

    def count(self, forced: int, classes: int) -> int:
        """How many of so many classes are active. However many are forced, draws have room."""
        settings = self.settings
        unforced = max(min(settings.num_sampled or 0, settings.active_count(1, classes) // 2), 1)
        return settings.active_count(unforced + forced, classes)

    def draw(
        self, layer: Layer, x: Tensor, count: int, forced: Tensor | None, **affine: Any
    ) -> tuple[Tensor, Tensor]:
        """A step's active classes and their log weights, as [rows, count] each."""
        if not len(x):
            return x.new_empty(0, count, dtype=torch.int64), x.new_empty(0, count).float()
        index = self.index_for(layer)
        index.begin_step(x, *layer.detached())
        return index.draw(x, count, forced, self.samples_seen, **affine)

    def active_logits(
        self, layer: Layer, x: Tensor, forced: Tensor | None, may_redraw: bool = True, **affine: Any
    ) -> ActiveLogits:
        """`affine` is the `scale` and the `shift` [classes] that the logits get before a softmax.

        When activation checkpointing repeats a call, it gets the first call's classes. If those
        are lost, that is an error unless `may_redraw`: the caller's result then means the same
        whichever classes are active.
        """
        count = self.count(0 if forced is None else forced.size(1), len(layer.weight))
        recomputing = is_recomputing()
        replayed = self.replay.find(x, forced, count, not may_redraw) if recomputing else None
        classes, log_weights = replayed or self.draw(layer, x, count, forced, **affine)
        factored = self.optimizer() is not None
        logits = layer.sparse(x, classes, factored, self.grad_read_error if factored else "")
        if not replayed:
            self.samples_seen += len(x)
            self.replay.record(x, forced, logits, classes, log_weights)
        if len(x) and not recomputing:
            for hook in self.hooks.values():
                hook(layer, x.detach(), ActiveLogits(logits.detach(), classes, log_weights))
        return ActiveLogits(logits, classes, log_weights)

    @contextmanager
    def updating_rows(self, weight: Tensor) -> Iterator[Tensor]:
        """Gives an optimizer a mask [classes], in which to set the rows that it changes.

        The next rehash can then skip the others.
        """
        index, version = self.index, weight._version
        yield index.dirty if index else weight.new_empty(len(weight), dtype=torch.bool)
        if index:
            index.confirm_dirty_rows(version, weight)


def index_state(head: "WTAHashHead") -> dict[str, Any] | None:
    """The stale codes that the next training step would use, for a checkpoint."""
    index = head.selector.index
    return {"settings": head.settings, "index": index.state_dict(head.weight)} if index else None


def load_index_state(head: "WTAHashHead", state: dict[str, Any] | None) -> None:
    """Takes what `index_state` gave. Under other settings, the next step hashes afresh."""
    if state and state["settings"] | (own := {"search_effort": 1}) == head.settings | own:
        head.selector.index_for(head.layer).load_state_dict(state["index"], head.weight)
