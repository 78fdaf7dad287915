"""With `exact_eval=False`, `argmax`, `max` and `topk` of eval mode's lazy logits search.

Decoding often changes a few logits first, to penalise or to forbid them. Such an edit gives
`EditedLogits`, which know the new values and leave the others lazy, and which are searched too.
Every other use computes all logits.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift._torch_private import without_subclasses
from lit_shift.functional.lazy.logits import LazyLogits
from lit_shift.functional.lazy.tensor import Deferred, aten
from lit_shift.wta.search.restriction import Restriction

FEW = 16  # one class in so many is worth computing by itself
_HANDLERS: dict[Callable, Callable] = {}


class Edits(NamedTuple):
    """Logits with their classes last. `known` is NaN where `base` holds, and may be wider."""

    base: LazyLogits
    known: Tensor | None

    def exact(self) -> Tensor:
        assert self.known is not None
        base = F.pad(self.base.later()(), (0, self.known.size(1) - self.base.size(1)))
        return torch.where(self.known.isnan(), base, self.known)

    def at(self, classes: Tensor) -> Tensor:
        """The exact logits of [rows, any] classes, rounded as all logits would be."""
        note, own = self.base.note, classes.clamp(0, self.base.size(-1) - 1)
        values = note.source.show(self.base.flat_rows(), own)
        for op, args, kwargs in note.calls:
            if op is aten.add:
                values = op(values, args[0].flatten()[own])
            elif op is not aten.clone:
                scalars = (a.flatten() if isinstance(a, Tensor) and a.dim() else a for a in args)
                values = op(values, *scalars, **{k: v for k, v in kwargs.items() if k == "dtype"})
        if self.known is None:
            return values
        known = self.known.gather(1, classes.clamp(min=0))
        return torch.where(known.isnan(), values, known)

    def topk(self, k: int) -> tuple[Tensor, Tensor]:
        note, known, count = self.base.note, self.known, self.base.size(-1)
        layer, x = note.source.operands(self.base.flat_rows())
        if note.has("add"):
            shift = note.steps[0][1].flatten()
            layer = layer.holding(layer.weight, shift + (0 if layer.bias is None else layer.bias))
        edited = None if known is None else ~known.isnan()
        only = None if edited is None else Restriction(None, edited[:, :count], x, count)
        found, classes = layer.topk(note.source.searcher, x, k, only)
        values = self.at(classes).masked_fill_(found.isneginf(), -math.inf)
        if known is not None and edited is not None:
            columns = edited.any(0).nonzero()[:, 0]
            others = known[:, columns].nan_to_num(-math.inf, math.inf, -math.inf)
            values = torch.cat([values, others], 1)
            classes = torch.cat([classes, columns.expand(len(x), -1)], 1)
        values, places = values.topk(k)
        return values, classes.gather(1, places)


class EditedLogits(Deferred):
    """Of two dimensions. Its `note` is its `Edits`."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with without_subclasses():
            handler = _HANDLERS.get(func)
            result = handler(func, *args, **kwargs) if handler else NotImplemented
            return func(*args, **kwargs) if result is NotImplemented else result

    @classmethod
    def record(cls, func: Any, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
        return None


def _edits_of(logits: Any, needs_values: bool = True) -> Edits | None:
    """If these are logits that a search can stand in for."""
    if isinstance(logits, EditedLogits) and (whole := logits.note):
        base, known = whole
        fits = logits.dim() == 2 and logits.stride() == known.stride() and len(logits) == len(known)
        if not (fits and not logits.storage_offset() and logits.size(1) >= base.size(1)):
            return None
        edits = Edits(base, known[:, : logits.size(1)])
    elif isinstance(logits, LazyLogits) and logits.class_dim() == logits.dim() - 1:
        edits = Edits(logits, None)
    else:
        return None
    source, steps = edits.base.note.source, edits.base.note.steps
    if not source.searcher or source.built is not None or not logits.numel():
        return None
    layer = source.formula.layer

    def keeps_order(number: int, name: str, given: Any) -> bool:
        if name == "add":  # as a part of the bias
            return not (number or layer.product.unit_rows) and given.dtype == layer.weight.dtype
        return name == "tanh" or (name == "mul" and bool(given > 0))

    may_search = (
        all(keeps_order(n, *step) for n, step in enumerate(steps)) and source.is_unchanged()
    )
    needs_grad = needs_values and logits.requires_grad and torch.is_grad_enabled()
    return edits if may_search and not needs_grad else None


def _handles(*functions: Callable) -> Callable:
    """In front of the handlers that training has for the same functions."""

    def register(handler: Callable) -> Callable:
        for function in functions:
            _HANDLERS[function], earlier = handler, LazyLogits.handlers.get(function)

            def either(*args: Any, _earlier: Any = earlier, **kwargs: Any) -> Any:
                result = handler(*args, **kwargs)
                return (
                    _earlier(*args, **kwargs) if result is NotImplemented and _earlier else result
                )

            LazyLogits.handlers[function] = either
        return handler

    return register


@_handles(torch.argmax, Tensor.argmax, torch.max, Tensor.max, torch.topk, Tensor.topk)
def _best(func: Callable, logits: Any = None, *args: Any, **kwargs: Any) -> Any:
    is_topk, is_argmax = func.__name__ == "topk", func.__name__ == "argmax"
    names = ("k", "dim") if is_topk else ("dim", "keepdim")
    given = dict(zip(names, args, strict=False)) | kwargs
    k, dim = given.get("k", 1), given.get("dim", -1 if is_topk else None)
    if len(args) > 2 or {*given} - {*names} or not isinstance(logits, Deferred):
        return NotImplemented
    if type(dim) is not int or type(k) is not int or not -logits.dim() <= dim < logits.dim():
        return NotImplemented
    rows = logits if dim % logits.dim() == logits.dim() - 1 else logits.movedim(dim, -1)
    edits = _edits_of(rows, needs_values=not is_argmax)
    if not edits or not 0 < k < edits.base.size(-1):
        return NotImplemented
    # With one more it shows where equal values leave the answer to their order, or to `<`.
    with torch.no_grad():
        values, classes = edits.topk(k + 1)
    if not (values[:, 0] >= values[:, k - 1]).logical_and_(values[:, k - 1] > values[:, k]).all():
        return NotImplemented
    vars(logits)["best"] = logits.cell.recipe, values, classes
    found = [t[:, :k].reshape(*rows.shape[:-1], k).movedim(-1, dim) for t in (values, classes)]
    values, classes = found if is_topk or given.get("keepdim") else (t.squeeze(dim) for t in found)
    pair = getattr(torch.return_types, func.__name__, None)
    return pair((values.clone(), classes.clone())) if pair else classes.clone()


def _is_plain(given: Any) -> bool:
    """A number or an ordinary tensor, with no NaN and no need of a gradient."""
    if not isinstance(given, Tensor):
        return isinstance(given, int | float) and given == given
    return type(given) is Tensor and not (given.requires_grad or given.isnan().any())


def _matrix_edits(logits: Any, *operands: Any) -> Edits | None:
    edits = _edits_of(logits) if isinstance(logits, Deferred) and logits.dim() == 2 else None
    return edits if edits and logits.is_cpu and all(map(_is_plain, operands)) else None


def _edited(edits: Edits, change: Callable[[Tensor], Tensor]) -> Any:
    """`change` gives a new tensor, and moves no column."""
    base: Any = edits.base
    known = edits.known
    if known is None:
        base, known = base.clone(), torch.full(base.shape, math.nan, dtype=base.dtype, device="cpu")
    known = change(known).contiguous()
    if known.dtype != base.dtype or known.shape[:-1] != base.shape[:-1]:
        return NotImplemented
    made = Edits(base, known)
    return EditedLogits.of(known, known.device, made.exact, made)


@_handles(Tensor.__lt__, Tensor.lt, torch.lt)
def _below(func: Callable, logits: Any = None, limit: Any = None, **other: Any) -> Any:
    """After `topk`, every class that it left out is below its values."""
    recipe, values, classes = getattr(logits, "__dict__", {}).get("best", (None,) * 3)
    if other or not (recipe and _matrix_edits(logits, limit) and logits.cell.recipe is recipe):
        return NotImplemented
    if getattr(limit, "shape", None) != (len(logits), 1) or len(values) != len(logits):
        return NotImplemented
    if not (below := values < limit)[:, -1].all():
        return NotImplemented
    return below.new_ones(logits.shape).scatter_(1, classes, below)


@_handles(torch.gather, Tensor.gather)
def _gather(
    func: Callable, logits: Any = None, dim: Any = 0, index: Any = None, **other: Any
) -> Any:
    edits = None if other or dim not in (1, -1) else _matrix_edits(logits, index)
    if not edits or index.dtype != torch.int64 or index.shape[:-1] != logits.shape[:-1]:
        return NotImplemented
    fits = 0 < FEW * index.size(1) <= logits.size(1) and len(index)
    return (
        edits.at(index)
        if fits and 0 <= index.min() <= index.max() < logits.size(1)
        else NotImplemented
    )


@_handles(torch.scatter, Tensor.scatter)
def _scatter(func: Callable, logits: Any = None, *args: Any, **other: Any) -> Any:
    edits = None if other else _matrix_edits(logits, *args)
    return _edited(edits, lambda known: func(known, *args)) if edits else NotImplemented


@_handles(F.pad)
def _pad(func: Callable, logits: Any, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    edits = _matrix_edits(logits, value or 0)
    if not (edits and mode == "constant" and len(pad) == 2 and pad[0] == 0 <= pad[1]):
        return NotImplemented
    return _edited(edits, lambda known: F.pad(known, pad, value=value))


@_handles(torch.masked_fill, Tensor.masked_fill, torch.where)
def _fill(func: Callable, *args: Any, **other: Any) -> Any:
    if other or len(args) != 3:
        return NotImplemented
    logits, mask, value = (args[2], *args[:2]) if func is torch.where else args
    if not isinstance(value, int | float) or not (edits := _matrix_edits(logits, mask, value)):
        return NotImplemented
    if (
        mask.dtype != torch.bool
        or mask.shape not in (logits.shape, logits.shape[1:])
        or not len(logits)
    ):
        return NotImplemented
    rows, columns = (~mask).expand(logits.shape).nonzero(as_tuple=True)
    most = int(rows.bincount(minlength=1).max())
    if not 0 < FEW * most <= logits.size(1):
        return _edited(edits, lambda known: known.masked_fill(mask, value))
    places = torch.arange(len(rows), device="cpu") - torch.searchsorted(rows, rows)
    kept = columns.new_zeros(len(logits), most).index_put_((rows, places), columns)
    filled = torch.full(logits.shape, value, dtype=logits.dtype, device="cpu")
    return filled.index_put_((rows, columns), edits.at(kept)[rows, places])


def _scale(func: Callable, logits: Any = None, *args: Any, **other: Any) -> Any:
    """Lazy logits note these by themselves."""
    is_positive = all(isinstance(given, int | float) and 0 < given < math.inf for given in args)
    if other or not is_positive or not (edits := _matrix_edits(logits)):
        return NotImplemented
    return _edited(edits._replace(base=func(edits.base, *args)), lambda known: func(known, *args))


_HANDLERS |= dict.fromkeys([Tensor.__truediv__, Tensor.div, Tensor.mul, Tensor.clone], _scale)
