"""Chooses a training step's classes, and computes their logits."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lit_shift._torch_private import version_of
from lit_shift.wta.layer import Layer
from lit_shift.wta.losses.active import Active, Choice
from lit_shift.wta.selection.index import TrainingIndex, key_of
from lit_shift.wta.selection.planner import Plan, Planner, Step
from lit_shift.wta.selection.pool import Pool
from lit_shift.wta.selection.probe import Affine
from lit_shift.wta.selection.replay import Replay, is_recomputing
from lit_shift.wta.settings import Settings

if TYPE_CHECKING:
    from lit_shift.wta.head import WTAHashHead

StepHook = Callable[[Layer, Tensor, Active], None]


def _may_probe(x: Tensor) -> bool:
    """A CUDA graph keeps to the scan, since no probe could change what it replays."""
    return x.is_cpu or (x.is_cuda and not torch.cuda.is_current_stream_capturing())


class Selector:
    """What a head keeps from one training step to the next. Its parts are made when needed."""

    def __init__(self, settings: Settings, samples_seen: int) -> None:
        self.samples_seen, self.replay = samples_seen, Replay()
        self.restart(settings, adapts=False)
        self.hooks: dict[int, StepHook] = OrderedDict()
        self.optimizer: Callable[[], Any] = lambda: None
        self.grad_read_error, self.has_warned = "", False

    def restart(self, settings: Settings, adapts: bool) -> None:
        self.settings, self.adapts = settings, adapts
        self.index: TrainingIndex | None = None
        self.planner: Planner | None = None
        self.is_pooling = False  # whether the last step's samples shared their classes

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
        self, layer: Layer, x: Tensor, count: int, forced: Tensor | None, **options: Any
    ) -> Choice:
        """By the scan, [rows, count]."""
        if not len(x):
            return Choice(x.new_empty(0, count, dtype=torch.int64), x.new_empty(0, count).float())
        index, self.is_pooling = self.index_for(layer), False
        index.begin_step(x, *layer.detached())
        return Choice(*index.draw(x, count, forced, self.samples_seen, **options))

    @torch.inference_mode(False)
    @torch.no_grad()
    def choose(
        self,
        layer: Layer,
        x: Tensor,
        forced: Tensor | None,
        is_own: bool,
        apart: bool,
        **affine: Any,
    ) -> Choice:
        count = self.count(0 if forced is None else forced.size(1), len(layer.weight))
        if is_own or not (self.adapts and len(x) and _may_probe(x)):
            return self.draw(layer, x, count, forced, **affine)

        def scan(more: int, rehash: bool) -> Choice:
            if rehash and self.index:
                self.index.steps_since_rehash = self.settings.rehash_every
            active = min(count + more, len(layer.weight))
            return self.draw(layer, x, active, forced, more_drawn=more // 2, **affine)

        labels = x.new_empty(len(x), 0, dtype=torch.int64) if forced is None else forced
        if self.index or not x.is_cpu:  # optimizers flag rows in it, and no capture could make it
            self.index_for(layer)
        if not self.planner or len(self.planner.pool.counts) != len(layer.weight):
            pool = Pool.starting_from(layer, x, Affine(**affine))
            self.planner = Planner(self.settings, pool, Plan())
        self.is_pooling = True  # unless the planner scans
        classes, width = layer.weight.shape[:2]
        step = Step(self.settings, len(x), classes, width, self.optimizer() is not None, apart)
        choice = self.planner.draw(step, layer, x, labels, Affine(**affine), scan)
        if self.index and self.is_pooling:
            self.index.skip_step(self.samples_seen + len(x))
        return choice

    def active_logits(
        self,
        layer: Layer,
        x: Tensor,
        forced: Tensor | None,
        is_own: bool = False,
        apart: bool = True,
        **affine: Any,
    ) -> Active:
        """`affine` is the `scale` and the `shift` [classes] that the logits get before a softmax.

        A loss that `is_own`, a user's, keeps to the settings, since a probe cannot know what
        matters to it. With `apart`, labels may lie beside a pool and not in it.

        When activation checkpointing repeats a call, it gets the first call's classes. If those
        are lost, that is an error for a user's loss. Ours mean the same whichever are active.
        """
        recomputing = is_recomputing()
        replayed = self.replay.find(x, forced, is_own) if recomputing else None
        choice = replayed or self.choose(layer, x, forced, is_own, apart, **affine)
        factored = self.optimizer() is not None
        logits = layer.chosen(x, choice, factored, self.grad_read_error if factored else "")
        if not replayed:
            self.samples_seen += len(x)
            self.replay.record(x, forced, is_own, logits, choice)
        if len(x) and not recomputing:
            for hook in self.hooks.values():
                hook(layer, x.detach(), Active(logits.detach(), *choice))
        return Active(logits, *choice)

    @contextmanager
    def updating_rows(self, weight: Tensor) -> Iterator[Tensor]:
        """Gives an optimizer a mask [classes], in which to set the rows that it changes.

        The next rehash can then skip the others.
        """
        index, version = self.index, version_of(weight)
        yield index.dirty if index else weight.new_empty(len(weight), dtype=torch.bool)
        if index:
            index.confirm_dirty_rows(version, weight)


def index_state(head: "WTAHashHead") -> dict[str, Any] | None:
    """The stale codes and the counts that the next training step would use, for a checkpoint."""
    index, planner = head.selector.index, head.selector.planner
    return {
        "settings": head.settings,
        "index": index and index.state_dict(head.weight),
        "planner": planner and planner.state_dict(),
    }


def load_index_state(head: "WTAHashHead", state: dict[str, Any] | None) -> None:
    """Takes what `index_state` gave. Under other settings, the next step hashes afresh."""
    if not state or state["settings"] | (own := {"search_effort": 1}) != head.settings | own:
        return
    selector = head.selector
    if state["index"]:
        selector.index_for(head.layer).load_state_dict(state["index"], head.weight)
    if state.get("planner"):
        selector.planner = Planner.from_state_dict(selector.settings, state["planner"])
