"""What a training head returns: logits that are computed only if something reads them.

| Use | What happens |
|---|---|
| A view, a cast, a copy, or a choice of rows | Nothing is computed |
| A multiple, `tanh`, a vector added to each row, `log_softmax` | Noted as a step, to apply later |
| A cross-entropy, in `wta/losses/lazy.py` | The steps are applied to the active classes alone |
| Anything else | All logits are computed, once, and the operation runs on them |
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from lit_shift._torch_private import (
    ATEN_LOG_SOFTMAX,
    ATEN_TO_COPY,
    is_shared,
    view_base,
    without_subclasses,
)
from lit_shift.functional.huge_pages import new_large
from lit_shift.functional.lazy.tensor import Deferred, aten, on_meta

_STEPS = {aten.mul: "mul", aten.div: "div", aten.add: "add", aten.neg: "neg", aten.tanh: "tanh"}
_STEPS |= {ATEN_LOG_SOFTMAX: "log_softmax", aten.clone: "copy", ATEN_TO_COPY: "copy"}
_IN_PLACE = {aten.mul_: aten.mul, aten.div_: aten.div, aten.add_: aten.add, aten.tanh_: aten.tanh}


class Lineage(NamedTuple):
    """How a block of lazy values follows from a forward pass.

    The block's memory is [outer, classes, inner]. `rows`, [outer * inner], has each one's row of
    the features, and is None if those are in order. A step is a name and an operand. `calls`
    are the operations themselves, casts too, each with its other arguments.
    """

    source: Any  # the pass, which has the number of its `classes`, and can `announce` a reader
    rows: Tensor | None = None
    inner: int = 1
    steps: tuple[tuple[str, Any], ...] = ()
    calls: tuple[tuple[Callable, list, dict[str, Any]], ...] = ()

    def has(self, step: str) -> bool:
        return any(name == step for name, _ in self.steps)

    def apply(self, active: Any) -> Tensor:
        """Takes the head's own active logits through the steps."""
        values = active.logits
        for name, operand in self.steps:
            if name == "log_softmax":
                values = values - (values + active.log_weights).logsumexp(1, keepdim=True)
            elif name == "add":
                values = values + operand.flatten()[active.classes]
            else:
                values = values.tanh() if name == "tanh" else values * operand
        return values

    def affine(self) -> dict[str, Any]:
        """The `scale` and the `shift` that the softmax sees, with `tanh` taken as the identity."""
        scale = shift = None
        for name, operand in self.steps:
            if name == "log_softmax":
                break
            if name == "add":
                shift = operand if shift is None else shift + operand
            elif name == "mul":
                scale = operand if scale is None else scale * operand
                shift = None if shift is None else shift * operand
        return {"scale": scale.clamp(min=0) if isinstance(scale, Tensor) else scale, "shift": shift}


def _by_row(numbers: tuple[int, ...], classes: int, inner: int) -> list[int]:
    """Strides or offsets in a block, as those among its rows."""
    return [n // (classes * inner) * inner + n % (classes * inner) for n in numbers]


class LazyLogits(Deferred):
    """Its `note` is a `Lineage`. A handler of a torch function may return NotImplemented."""

    handlers: ClassVar[dict[Callable, Callable]] = {}

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with without_subclasses():
            handler = cls.handlers.get(func)
            result = handler(func, *args, **kwargs) if handler else NotImplemented
            return func(*args, **kwargs) if result is NotImplemented else result

    def memory(self, reader: str, writable: bool = False) -> Tensor:
        if self.cell.recipe:
            self.cell.recipe.note.source.announce(reader)
        return super().memory(reader, writable)

    def class_dim(self) -> int | None:
        """The dimension that has all classes in order, if there is one and the note holds."""
        if not (note := self.note):
            return None
        classes, sizes = note.source.classes, list(zip(self.shape, self.stride(), strict=True))
        if (classes, note.inner) not in sizes:
            return None
        dim, block = sizes.index((classes, note.inner)), classes * note.inner
        reach = sum(max(n - 1, 0) * (step % block) for n, step in sizes[:dim] + sizes[dim + 1 :])
        return dim if reach + int(self.storage_offset()) % block < note.inner else None

    def rows(self, dim: int) -> Tensor:
        """Each row's number among the features, in this shape but for a size of 1 on `dim`."""
        note, shape = self.note, [1 if d == dim else n for d, n in enumerate(self.shape)]
        classes, rows = note.source.classes, note.rows
        if rows is None:
            rows = torch.arange(self.cell.size // classes, device=self.device)
        steps = *self.stride(), int(self.storage_offset())
        *strides, offset = _by_row(steps, classes, note.inner)
        return rows.as_strided(shape, strides, offset)

    def flat_rows(self) -> Tensor | None:
        """Those of logits with their classes last, or None if they are all rows in order."""
        in_order = self.note.inner == 1 and self._is_laid_out_as(self) and self.is_contiguous()
        return self.note.rows if in_order else self.rows(self.dim() - 1).flatten()

    def _is_laid_out_as(self, like: Tensor) -> bool:
        return self.numel() == self.cell.size and self.stride() == like.stride()

    @classmethod
    def record(cls, func: Any, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
        op = _IN_PLACE.get(func.overloadpacket, func.overloadpacket)
        if func in (aten.mul.Tensor, aten.add.Tensor) and not (isinstance(args[0], cls) or kwargs):
            args = args[::-1]
        if not (op in _STEPS or func is aten.index.Tensor) or not isinstance(self := args[0], cls):
            return None
        if (dim := self.class_dim()) is None or self.note.has("weigh"):
            return None
        if op is aten.index:
            return self._chosen_rows(args[1], dim)
        if not all(type(a) in (Tensor, nn.Parameter) for a in args[1:] if isinstance(a, Tensor)):
            return None
        if _STEPS[op] != "copy" and kwargs:
            return None
        if kwargs.get("device") not in (None, self.device) or kwargs.get("pin_memory"):
            return None
        options = {key: value for key, value in kwargs.items() if key != "device"}
        if op is aten.mul and self._takes_soft_targets(args[1]):
            made = self._weighed(args[1], dim)
        elif steps := self._steps(_STEPS[op], list(args[1:]), dim):
            made = self._derived(op, *steps, options, dim)
        else:
            return None
        if op is func.overloadpacket or made is None:
            return made
        if not self._is_laid_out_as(made) or made.dtype != self.dtype or self.cell.copy is not None:
            return None
        self.cell.recipe = made.cell.recipe
        return self

    def _steps(self, name: str, args: list, dim: int) -> tuple[tuple, list] | None:
        """The steps of an operation, if it can be noted, and a copy of its arguments."""
        normalised, given = self.note.has("log_softmax"), args[0] if args else None
        if name in ("copy", "tanh"):
            return ((("tanh", None),) if name == "tanh" else ()), args
        if name == "log_softmax":
            fits = not normalised and args[0] % self.dim() == dim
            return (((name, None),), args) if fits else None
        if not isinstance(given, Tensor):
            number: Any = -1 if name == "neg" else given
            if name == "add" or isinstance(number, complex) or not 0 < abs(number) < math.inf:
                return None
            step = ("mul", 1 / number if name == "div" else number)
            return ((step,), args) if number > 0 or normalised else None
        classes, last = self.size(dim), dim == self.dim() - 1
        if name == "add":
            fits = last and given.shape[-1:] == (classes,) and given.numel() == classes
        else:
            fits = given.numel() == 1
        if not fits or given.is_complex() or (given.dim() and given.device != self.device):
            return None
        given = given.detach().clone()
        if name == "add":
            return ((name, given),), [given]
        number = given.reshape(()).to(torch.promote_types(self.dtype, torch.float32))
        return (("mul", 1 / number if name == "div" else number),), [given]

    def _takes_soft_targets(self, given: Any) -> bool:
        if not (isinstance(given, Tensor) and given.is_floating_point()):
            return False
        return (given.shape, given.device) == (self.shape, self.device) and self.note.has(
            "log_softmax"
        )

    def _weighed(self, given: Tensor, dim: int) -> Any:
        """timm multiplies by negative targets, so their copy is made to have positive sums."""
        sums = given.sum(dim, keepdim=True, dtype=torch.promote_types(given.dtype, torch.float32))
        signs = torch.ones_like(sums, dtype=given.dtype).masked_fill_(sums < 0, -1)
        targets = torch.mul(given.detach(), signs, out=new_large(given, given.shape))
        steps = (("weigh", (targets, sums)),)
        return self._derived(lambda a, b, c: a * b * c, steps, [targets, signs], {}, dim)

    def _derived(self, op: Any, steps: tuple, args: list, kwargs: dict, dim: int) -> Any:
        like = op(on_meta(self), *map(on_meta, args), **kwargs)
        note, values = self.note, self.later()
        if like.shape != self.shape or not like.is_floating_point():
            return None
        rows, inner = note.rows, like.stride(dim)
        if not self._is_laid_out_as(like):
            own = self.rows(dim)
            rows = own.new_empty(own.numel())
            rows.as_strided(own.shape, _by_row(like.stride(), self.size(dim), inner)).copy_(own)
        note = Lineage(
            note.source, rows, inner, note.steps + steps, (*note.calls, (op, args, kwargs))
        )
        return self.of(like, self.device, lambda: op(values(), *args, **kwargs), note)

    def _chosen_rows(self, indices: list, dim: int) -> Tensor | None:
        """`self[indices]`, where those leave the last dimension, the classes, alone."""
        covered = sum(i.dim() if i is not None and i.element_size() == 1 else 1 for i in indices)
        if not covered <= dim == self.dim() - 1:
            return None
        indices, values = [i if i is None else i.clone() for i in indices], self.later()
        rows = aten.index(self.rows(dim), indices)
        like = torch.empty(*rows.shape[:-1], self.size(dim), dtype=self.dtype, device="meta")
        note = self.note._replace(rows=rows.flatten(), inner=1)
        return self.of(like, self.device, lambda: aten.index(values(), indices), note)


def _reshaping(name: str) -> Callable:
    """Autograd makes a subclass's views anew from their base, and would miss an `unsqueeze_`."""

    def in_place(self: LazyLogits, *args: Any, **kwargs: Any) -> Tensor:
        if self.requires_grad and is_shared(self):
            raise RuntimeError(
                f"{name}_ cannot reshape lazy logits that a view or the graph refers to; use {name}"
            )
        if (base := view_base(self)) is None or not self.requires_grad:
            return getattr(Tensor, f"{name}_")(self, *args, **kwargs)
        like = getattr(on_meta(self), name)(*args, **kwargs)
        with torch.enable_grad():
            view = base.as_strided(like.shape, like.stride(), like.storage_offset())
        torch.utils.swap_tensors(self, view)
        return self

    return torch.compiler.disable(in_place)


for _name in ("squeeze", "unsqueeze", "t", "transpose", "swapaxes", "swapdims", "as_strided"):
    setattr(LazyLogits, f"{_name}_", _reshaping(_name))
