"""Keeps the weight of a forward pass for as long as its logits may still be computed.

Most loops log their logits after the optimizer has stepped. So while unbuilt logits are referenced:

- a hashed optimizer keeps the rows that it overwrites;
- before any other optimizer's step, and before loading, the weight is copied, which takes a small
  part of the time that computing the logits would;
- where no optimizer is known to hold the weight, as under an update by hand, backward copies it.

Logits that outlive a second step are computed then, so that a list of them holds no weights.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from lit_shift._torch_private import version_of
from lit_shift.functional.checks import raise_if_any
from lit_shift.functional.huge_pages import new_large

CHANGED = (
    "the head's weight was written to, and not by an optimizer, after these logits were returned "
    "and before they were first read. Read them earlier, as with logits.detach().sum()"
)
CAPTURED = (
    "these logits were returned while a CUDA graph was captured, and its replays do not compute "
    "them. Read them inside the capture, as with logits.detach() + 0"
)
_passes: "weakref.WeakSet[HeldWeight]" = weakref.WeakSet()
_optimizers: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()  # those that have stepped


def _is_capturing(weight: Tensor) -> bool:
    return weight.is_cuda and torch.cuda.is_current_stream_capturing()


def _copy_of(weight: Tensor) -> Tensor:
    return new_large(weight, weight.shape).copy_(weight.detach())


def _fingerprint(weight: Tensor) -> Tensor:
    """Shows writes that bump no version, as through `.data`, unless they are to few rows."""
    return weight.detach()[:: max(len(weight) // 256, 1), 0].clone()


class HeldWeight:
    """The part of a forward pass that holds its weight.

    `optimizer` gives the hashed one, if any. A `transient` weight may be freed as the call returns.
    The logits of a `shared` one can be computed only by all processes together.
    """

    def __init__(self, weight: Tensor, optimizer: Callable, transient: bool, shared: bool) -> None:
        self.parameter, self.optimizer, self.is_shared = weight, optimizer, shared
        self.weight, self.is_kept = weight.detach(), False
        self.built: Tensor | None = None  # the logits
        self.copy: Tensor | None = None
        if transient:
            self.weight = self.copy = _copy_of(weight)
        self.overwritten: tuple[Tensor, Tensor] | None = None  # rows, and their values
        self.version, self.fingerprint = version_of(self.weight), _fingerprint(self.weight)
        self.is_captured = _is_capturing(weight)
        _watch_optimizers()
        _passes.add(self)

    def logits(self, reader: str) -> Tensor:
        raise NotImplementedError

    @property
    def is_current(self) -> bool:
        return not self.is_kept and self.version == version_of(self.weight)

    def is_unchanged(self) -> bool:
        """`is_current`, and as far as a sample of its values shows. It waits for the device."""
        same = self.is_current and self.parameter.data_ptr() == self.weight.data_ptr()
        return same and torch.equal(_fingerprint(self.weight), self.fingerprint)

    def _differs_from(self, weight: Tensor) -> Tensor:
        return ~_fingerprint(weight).isclose(self.fingerprint, 0, 0, equal_nan=True)

    def weight_then(self) -> Tensor:
        if self.is_captured and not _is_capturing(self.weight):
            raise ValueError(CAPTURED)
        weight = self.weight if self.copy is None else self.copy
        if self.copy is None and self.version != version_of(weight):
            raise ValueError(CHANGED)
        weight = weight.index_copy(0, *self.overwritten) if self.overwritten else weight
        raise_if_any(self._differs_from(weight), CHANGED)
        return weight

    def needs_keeping(self) -> bool:
        """Called before the weight is written. A pass that has outlived a write is settled."""
        was_kept, self.is_kept, moved = self.is_kept, True, self.version != version_of(self.weight)
        too_late = (self.copy is None and moved) or self.is_captured > _is_capturing(self.weight)
        if self.built is not None or too_late:
            _passes.discard(self)
            return False
        if self.is_shared:
            if self.overwritten:
                self.copy, self.overwritten = self.weight_then(), None
        elif was_kept and (self.overwritten or moved or self._differs_from(self.parameter).any()):
            self.logits("holding them over two steps")
        return self.built is None and self.copy is None


def _waiting_for(weight: Tensor) -> list[HeldWeight]:
    """The passes that need the weight's present memory. A cast gives it new memory."""
    waiting = [each for each in list(_passes) if each.parameter is weight and each.needs_keeping()]
    return [each for each in waiting if each.weight.data_ptr() == weight.data_ptr()]


def keep_weight(weight: Tensor) -> None:
    waiting = _waiting_for(weight)
    copy = _copy_of(weight) if waiting else None
    for each in waiting:
        each.copy = copy


def _holds(optimizer: Optimizer, weight: Tensor) -> bool:
    return any(p is weight for group in optimizer.param_groups for p in group["params"])


def keep_unless_optimized(weight: Tensor, optimizer: Optimizer | None) -> None:
    """For the backward pass. `optimizer` is the head's hashed one."""
    if optimizer is None and _passes and not any(_holds(each, weight) for each in _optimizers):
        keep_weight(weight)


@contextmanager
def overwriting(weight: Tensor, rows: Tensor | None) -> Iterator[None]:
    """Around a hashed optimizer's update of these rows, which may repeat, or of any."""
    waiting = []
    if rows is None or not (rows.is_cpu or rows.numel() < len(weight)):
        keep_weight(weight)
    elif waiting := _waiting_for(weight):
        if rows.is_cpu:  # a GPU would have to wait for their number
            mask = rows.new_zeros(len(weight), dtype=torch.bool)
            rows = mask.index_fill_(0, rows.flatten(), True).nonzero()
        out = new_large(weight, (rows.numel(), *weight.shape[1:]))
        kept = rows.flatten(), torch.index_select(weight.detach(), 0, rows.flatten(), out=out)
    yield
    for each in waiting:
        each.overwritten, each.version = kept, version_of(each.weight)


def _keep_from(optimizer: Optimizer) -> None:
    for weight in {p.parameter for p in _passes if p.optimizer() is not optimizer}:
        if _holds(optimizer, weight) and weight.grad is not None:
            keep_weight(weight)


@torch.compiler.disable
def _before_step(optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]) -> Any:
    """A closure, such as Lightning's, makes its logits inside the step."""
    _optimizers.add(optimizer)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        return _keep_from(optimizer)

    def closure_then_keep(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        _keep_from(optimizer)
        return loss

    if len(args) > 1:
        return (args[0], closure_then_keep, *args[2:]), kwargs
    return args, {**kwargs, "closure": closure_then_keep}


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
