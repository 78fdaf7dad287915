"""The gradient of lazy logits under a hashed loss, which is zero outside the active classes.

It goes back through autograd's own graph, so hooks, DDP, FSDP and activation checkpointing see
what they see under a dense layer. Only the active values are carried along. Whatever else reads
it, such as a hook or its sum with a dense gradient, gets it in full.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_shift._torch_private import ATEN_LOG_SOFTMAX_BACKWARD, ATEN_TO_COPY, backward_retains_graph
from lit_shift.functional.higher_order import Traced
from lit_shift.functional.lazy.logits import LazyLogits
from lit_shift.functional.lazy.tensor import Deferred, aten, on_meta

# These undo a choice of rows, a cast or a copy. A pick knows its rows, so its values stay the same.
_MOVES = (aten.clone, ATEN_TO_COPY, aten.slice_backward, aten.select_backward)


class Pick(NamedTuple):
    """The active classes that one loss drew from a forward pass, with the layer's own logits."""

    active: Any  # the `logits`, the `classes` and their `log_weights`, as `Active` has them
    classes: int
    traced: Traced
    owner: object  # by which the pass knows it again


Parts = list[tuple[Pick, Tensor]]


def _is_whole(given: Any) -> bool:
    """Whether it is such a gradient, unwritten, and no mere part of one."""
    fits = isinstance(given, LogitGrad) and given.numel() == given.cell.size
    return fits and given.note is not None


def _parts_after(op: Any, args: tuple) -> Parts | None:
    """The parts of an operation's result, if it is one that autograd's formulas use here."""
    parts, other = args[0].note, args[1] if len(args) > 1 else None

    def each(change: Callable[[Tensor, Any], Tensor]) -> Parts:
        return [(pick, change(values, pick.active)) for pick, values in parts]

    if op in _MOVES or op is aten.new_zeros:
        return parts if op in _MOVES else []
    if op is aten.neg:
        return each(lambda grad, _: -grad)
    if op is aten.add and _is_whole(other) and args[1].shape == args[0].shape:
        return parts + args[1].note
    if op is aten.index_put and not parts and _is_whole(args[2]):
        return args[2].note
    if isinstance(other, LazyLogits) and (note := other.note) and not note.has("weigh"):
        formulas: dict[Any, Callable[[Tensor, Any], Tensor]] = {
            aten.mul: lambda grad, active: grad * note.apply(active),
            aten.tanh_backward: lambda grad, active: grad * (1 - note.apply(active).square()),
            ATEN_LOG_SOFTMAX_BACKWARD: lambda grad, active: (
                grad - (note.apply(active) + active.log_weights).exp() * grad.sum(1, keepdim=True)
            ),
        }
        return each(formulas[op]) if op in formulas else None
    if op in (aten.mul, aten.div) and (not isinstance(other, Tensor) or other.numel() == 1):
        number = other.reshape(()) if isinstance(other, Tensor) else other
        return each(lambda grad, _: op(grad, number))
    return None


class LogitGrad(Deferred):
    """Its `note` lists parts that add up: a pick, and the gradient at that one's active classes."""

    @classmethod
    def record(cls, func: Any, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
        op, self = func.overloadpacket, args[0] if args else None
        if not (isinstance(self, cls) and _is_whole(self)):
            return None
        if op is aten.sum and "out" not in kwargs:
            return self._summed(func(on_meta(self), *args[1:], **kwargs), args[1:])
        if {*kwargs} & {"alpha", "out", "rounding_mode"} or kwargs.get("device") not in (
            None,
            self.device,
        ):
            return None
        if (parts := _parts_after(op, args)) is None:
            return None
        metas = [*map(on_meta, args)]
        options = {key: value for key, value in kwargs.items() if key != "device"}
        like = metas[0] if op is aten.index_put else func(*metas, **options)
        if not like.is_floating_point():
            return None
        sources = [a.later() if isinstance(a, Deferred) else a for a in args]

        def compute() -> Tensor:
            return func(*(each() if callable(each) else each for each in sources), **kwargs)

        return cls.of(like, self.device, compute, parts)

    def _summed(self, like: Tensor, args: tuple) -> Tensor | None:
        """The gradient of a factor of all logits, or of a vector that was added to each row."""
        dims = [dim % self.dim() for dim in (args[0] or [])] if args else []
        by_class = dims and self.dim() - 1 not in dims and like.numel() == self.size(-1)
        if not self.note or not (like.numel() == 1 or by_class):
            return None
        total = self.note[0][1].new_zeros(like.numel())
        for pick, values in self.note:
            if not by_class:
                total += values.sum()
            elif pick.classes == len(total):
                classes = pick.active.classes
                total.index_add_(0, classes.flatten(), values.sum_to_size(classes.shape).flatten())
            else:
                return None
        return total.to(like.dtype).view(like.shape)


class Entries(torch.autograd.Function):
    """The values of lazy logits [..., classes] at a pick's active classes."""

    @staticmethod
    def forward(ctx: Any, logits: LazyLogits, pick: Pick) -> Tensor:
        ctx.pick, ctx.like = pick, torch.empty(logits.shape, dtype=logits.dtype, device="meta")
        return logits.note.apply(pick.active).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        pick, like = ctx.pick, ctx.like

        def dense() -> Tensor:
            classes = pick.active.classes.expand_as(grad)
            rows = grad.new_zeros(len(grad), like.size(-1)).scatter_add(1, classes, grad)
            return rows.to(like.dtype).view(like.shape)

        if torch.is_grad_enabled():  # for a second derivative
            return dense(), None
        if not backward_retains_graph():
            ctx.pick = None
        return LogitGrad.of(like, grad.device, dense, [(pick, grad)]), None
