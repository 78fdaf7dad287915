"""Gives a head's parameters, their gradients and an optimizer's state rows for new classes."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lit_shift._errors import InputError
from lit_shift.functional.row_grad import RowGrad
from lit_shift.wta.settings import MAX_CLASSES, check_int

# Joins a tensor that has a row for each class with the rows of the new ones.
Append = Callable[[Tensor, Tensor], Tensor]
REPLACED = (
    "add_classes has replaced this parameter, and the head no longer uses it. Give add_classes the "
    "optimizer, or make a new one afterwards; tie a layer that shared the weight again"
)


def new_rows(count_or_rows: int | Tensor, weight: Tensor, classes: int) -> Tensor:
    """Checks `add_classes`'s argument. A count gives rows that are drawn as `nn.Linear`'s are."""
    width = weight.size(1)
    if not isinstance(count_or_rows, Tensor):
        count = check_int("the count of new classes", count_or_rows, 0, MAX_CLASSES - classes)
        return weight.new_empty(count, *weight.shape[1:]).uniform_(-(width**-0.5), width**-0.5)
    rows = count_or_rows.detach()
    if not rows.is_floating_point() or rows.dim() not in (1, 2) or rows.size(-1) != width:
        raise InputError(
            f"the new rows must be floating-point, of shape [count, {width}] or [{width}]; "
            f"got {rows.dtype} of shape {list(rows.shape)}"
        )
    rows = rows.to(weight).reshape(-1, *weight.shape[1:])
    if not rows.isfinite().all():
        raise InputError("the new rows must be finite; the mean of no features is NaN")
    return rows


def _per_class_state(optimizer: torch.optim.Optimizer, parameter: Tensor) -> list[str]:
    """The keys of the state that has a row for each class."""
    keys = []
    for key, value in optimizer.state.get(parameter, {}).items():
        if not isinstance(value, Tensor) or not value.dim():
            continue
        is_aligned = value.dim() == parameter.dim() or key == "last_steps"
        if is_aligned and len(value) == len(parameter):
            keys.append(key)
        elif len(value) != 1:
            raise InputError(
                f"add_classes cannot extend the state {key!r} of {type(optimizer).__name__}, which "
                f"has shape {list(value.shape)}; leave the optimizer out, and make a new one"
            )
    return keys


def check_optimizer(optimizer: Any, head: nn.Module) -> None:
    own = set(head.parameters())
    if not any(p in own for group in optimizer.param_groups for p in group["params"]):
        raise InputError(f"this {type(optimizer).__name__} has none of the head's parameters")
    for parameter in own:
        _per_class_state(optimizer, parameter)


def extended(
    old: Tensor, rows: Tensor, optimizer: torch.optim.Optimizer | None, append: Append
) -> nn.Parameter:
    """A longer parameter, which takes over the old one's gradient and place in the optimizer."""
    new = nn.Parameter(append(old.detach(), rows), old.requires_grad)
    if isinstance(grad := old.grad, RowGrad) and append is concatenate and (kept := grad.factors()):
        new.grad = RowGrad.of(new, kept, grad.content.read_error)
    elif grad is not None:
        new.grad = append(grad, torch.zeros_like(rows))
    old.grad = None
    if optimizer:
        keys = _per_class_state(optimizer, old)
        state = optimizer.state.pop(old, {})
        for key in keys:
            start = float(state["step"]) if key == "last_steps" else 0  # nothing to catch up with
            value = state[key]
            state[key] = append(value, value.new_full((len(rows), *value.shape[1:]), start))
        if state:
            optimizer.state[new] = state
        for group in optimizer.param_groups:
            group["params"][:] = [new if p is old else p for p in group["params"]]
    return new


def concatenate(old: Tensor, rows: Tensor) -> Tensor:
    return torch.cat([old, rows])


class ReplacedWeights:
    """An optimizer that still holds a replaced weight would leave the head untrained, silently.

    So after each backward pass, such a weight has a gradient that raises when it is read.
    """

    def __init__(self) -> None:
        self._weights: list[weakref.ref[Tensor]] = []

    def add(self, old: Tensor, new: Tensor) -> None:
        self._weights = [*(each for each in self._weights if each() is not None), weakref.ref(old)]
        if new.requires_grad:
            new.register_post_accumulate_grad_hook(self._mark)

    def _mark(self, _: Tensor) -> None:
        for each in self._weights:
            if (weight := each()) is not None:
                weight.grad = RowGrad.unreadable(weight, REPLACED)
