"""Gives a head's parameters, their gradients and an optimizer's state rows for new classes."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lit_shift._errors import InputError
from lit_shift.functional.row_grad import RowGrad
from lit_shift.wta.parallel import collectives
from lit_shift.wta.settings import MAX_CLASSES, check_int

if TYPE_CHECKING:
    from lit_shift.wta.head import WTAHashHead

# Joins a tensor that has a row for each class with the rows of the new ones.
Append = Callable[[Tensor, Tensor], Tensor]
REPLACED = (
    "add_classes has replaced this parameter, and the head no longer uses it. Give add_classes the "
    "optimizer, or make a new one afterwards; tie a layer that shared the weight again"
)
_replaced = WeakIdKeyDictionary()  # by parameter, weak references to those whose place it took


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
    _leave_behind(old, new)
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


def _leave_behind(old: Tensor, new: Tensor) -> None:
    """An optimizer that still holds a replaced parameter would leave the head untrained, silently.

    So after each backward pass, such a parameter has a gradient that raises when it is read.
    """
    earlier = [each for each in _replaced.pop(old, []) if each() is not None]
    _replaced[new] = replaced = [*earlier, weakref.ref(old)]

    def mark(_: Tensor) -> None:
        for each in replaced:
            if (parameter := each()) is not None:
                parameter.grad = RowGrad.unreadable(parameter, REPLACED)

    new.requires_grad_().register_post_accumulate_grad_hook(mark)  # a frozen head may thaw
    new.requires_grad_(old.requires_grad)


def add_classes(
    head: "WTAHashHead", count_or_rows: int | Tensor, optimizer: torch.optim.Optimizer | None = None
) -> Tensor:
    """Appends classes, which the next call can find. The old ones stay as they are.

    The weight and the bias become new parameters, and a new class gets the median bias.
    Settings that were not given follow the new size.

    A row is used as it is given, so scale it like the others. Afterwards, tie a layer that shared
    the weight again, and wrap the model in DDP again. An optimizer that was left with the old
    parameters raises an error at its next step.

    Args:
        count_or_rows: How many classes to add, with rows drawn as `nn.Linear` draws them; or
            their rows, as [count, in_features] or [in_features].
        optimizer: Takes the new parameters, and keeps its state for the old classes. By default
            the `HashedSGD` or `HashedAdamW` of a head that hashes.

    Returns:
        The indices of the new classes.

    Raises:
        ValueError: The count is negative, the rows have another width or are not finite, or
            the optimizer lacks the head or has state that is not laid out by class. The head
            is then as it was.
    """
    known: Any = optimizer or head.selector.optimizer()
    optimizer = getattr(known, "optimizer", known)  # Lightning wraps it
    if optimizer:
        check_optimizer(optimizer, head)
    first, partition = head.num_classes, head.partition
    append: Append = partition.appended if partition else concatenate
    with torch.inference_mode(False), torch.no_grad():
        rows = new_rows(count_or_rows, head.weight, first)
        if partition:
            collectives.agree(partition.group, f"add_classes of {len(rows)}")
            head.partition = partition._replace(classes=first + len(rows)).checked()
        head.weight = extended(head.weight, rows, optimizer, append)
        if head.bias is not None:
            typical = head.bias.masked_fill(head.bias.isinf(), torch.nan).nanmedian().nan_to_num()
            head.bias = extended(head.bias, typical.repeat(len(rows)), optimizer, append)
    head.out_features += len(rows)
    if hasattr(head, "out_channels"):
        vars(head)["out_channels"] = head.out_features
    head.selector.optimizer = lambda: None
    head.configure()
    if optimizer and hasattr(optimizer, "follow_growth"):
        optimizer.follow_growth(head)
    return torch.arange(first, head.num_classes, device=head.weight.device)
