"""A weight gradient that is kept as its factors until something reads it.

The gradient of row n is the sum of `grad[b, a] * x[b]` over the pairs with `active[b, a] == n`.
Those factors are far smaller than the weight, and the hashed optimizers update straight from them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift import native
from lit_shift._torch_private import (
    ATEN_FOREACH_MUL_,
    ATEN_FOREACH_NORM,
    ATEN_UNSCALE_,
    make_wrapper_subclass,
    tree_map_only,
)

aten = torch.ops.aten
_SCALINGS = (aten.mul_.Tensor, aten.mul_.Scalar, aten.div_.Tensor, aten.div_.Scalar)


def has_row_kernels(weight: Tensor, x: Tensor | None = None) -> bool:
    """Whether the kernels take this weight as it is, and these features, if there are any."""
    x = weight if x is None else x
    return native.has_kernels(x) and weight.dtype == native.compute_dtype(x, weight.dtype)


class Factors(NamedTuple):
    grad: Tensor  # [batch, count]
    x: Tensor  # [batch, width]
    active: Tensor  # [batch, count]

    @staticmethod
    def of_rows(grad: Tensor, classes: Tensor) -> "Factors":
        """Of these classes' whole rows of a gradient. Each is a sample with one active class."""
        rows = grad.flatten(1).float().contiguous()
        has_grad = torch.linalg.vector_norm(rows, 1, dim=1, keepdim=True) != 0
        return Factors(has_grad.float(), rows, classes[:, None])

    def padded(self, batch: int, count: int) -> "Factors":
        """The same gradient; pairs whose `grad` is zero count for nothing."""
        more = (0, count - self.grad.size(1), 0, batch - len(self.x))
        return Factors(
            F.pad(self.grad, more), F.pad(self.x, (0, 0, *more[2:])), F.pad(self.active, more)
        )

    def operands(self) -> tuple:
        """For the kernels. Those of a GPU also take the pairs' order by class."""
        if not native.uses_cuda_kernels(self.x):
            return *self, None
        # Keys of half the size halve the passes of torch's radix sort.
        return *self, self.active.flatten().int().argsort(stable=True)

    def dense(self, like: Tensor) -> Tensor:
        """With the shape and type of the weight `like`."""
        out = self.x.new_empty(like.shape, dtype=like.dtype)
        native.kernels(self.x).sparse_weight_grad(*self.operands(), out.flatten(1))
        return out

    def norm(self, classes: int) -> Tensor:
        squares = self.x.new_empty(classes)
        native.kernels(self.x).sparse_weight_norms(*self.operands(), squares)
        return squares.sum().sqrt()


def concatenated(parts: Sequence[Factors]) -> Factors:
    """The factors of the parts' sum."""
    if len(parts) == 1:
        return parts[0]
    count = max(part.grad.size(1) for part in parts)
    alike = [part.padded(len(part.x), count) for part in parts]
    return Factors(*(torch.cat(tensors) for tensors in zip(*alike, strict=True)))


def update_rows(
    kernel: str,
    reference: Callable[..., None],
    grad: Tensor | Factors,
    options: tuple,
    weight: Tensor,
    state: tuple,
    dirty: Tensor,
) -> None:
    """An optimizer's step on a [classes, width] weight. From factors, no gradient is stored."""
    if not isinstance(grad, Factors):
        reference(grad.flatten(1), options, weight, state, dirty)
    elif all(tensor is None or tensor.is_contiguous() for tensor in (weight, *state)):
        getattr(native.kernels(weight), kernel)(*grad.operands(), *options, weight, *state, dirty)
        torch.autograd.graph.increment_version(weight)
    else:
        reference(grad.dense(weight), options, weight, state, dirty)


@dataclass
class _Content:
    """Shared by a gradient and its detached aliases."""

    parts: list[Factors]
    read_error: str
    dense: Tensor | None = None


class RowGrad(Tensor):
    """Stands in `weight.grad`. Accumulating two only lists their factors.

    Its norm and its scaling, as by `clip_grad_norm_` and GradScaler, work on the factors too. Any
    other operation first turns it into the dense gradient, so DDP and other optimizers see the
    right values. With a `read_error`, every read raises that message instead.
    """

    content: _Content

    @staticmethod
    def __new__(cls, like: Tensor, content: _Content) -> "RowGrad":
        self = make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
        self.content = content
        return self

    @staticmethod
    def of(weight: Tensor, factors: Factors, read_error: str) -> "RowGrad":
        return RowGrad(weight, _Content([factors], read_error))

    @staticmethod
    def unreadable(weight: Tensor, read_error: str) -> "RowGrad":
        return RowGrad(weight, _Content([], read_error))

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        self.content = new.content if isinstance(new, RowGrad) else _Content([], "", new.detach())

    def factors(self) -> Factors | None:
        """None once it has become dense."""
        return concatenated(self.content.parts) if self.content.parts else None

    def densified(self) -> Tensor:
        content = self.content
        if content.dense is None:
            if content.read_error:
                raise RuntimeError(content.read_error)
            content.dense = concatenated(content.parts).dense(self)
            content.parts = []
        return content.dense

    def _can_list(self, other: Any) -> bool:
        """Factors are listed only while they are smaller than the dense gradient."""
        if not (isinstance(other, RowGrad) and self.content.parts and other.content.parts):
            return False
        samples = sum(len(part.x) for part in self.content.parts + other.content.parts)
        return samples <= len(self) or bool(self.content.read_error)

    def _merged(self) -> Factors:
        """The factors as one part that this gradient alone has, to change in place."""
        grad, x, active = concatenated(self.content.parts)
        self.content.parts = [Factors(grad.clone(), x, active)]
        return self.content.parts[0]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0]
        if func is aten.detach.default:
            return RowGrad(first, first.content)
        adds = func in (aten.add.Tensor, aten.add_.Tensor) and not kwargs
        if adds and isinstance(first, RowGrad) and first._can_list(args[1]):
            parts = first.content.parts + args[1].content.parts
            if func is aten.add.Tensor:
                return RowGrad(first, _Content(parts, first.content.read_error))
            first.content.parts = parts
            return first
        if func is ATEN_UNSCALE_.default:
            factors = [each._merged() for each in first if _is_factored(each)]
            if factors:  # a cosine head has its values in `x`
                func([each.x for each in factors], args[1], torch.ones_like(args[2]))
            args = (
                [each for each in first if not _is_factored(each)] + [f.grad for f in factors],
                *args[1:],
            )
        elif func is ATEN_FOREACH_NORM.Scalar and len(args) <= 2 and not kwargs:
            return [torch.linalg.vector_norm(each, *args[1:]) for each in first]
        elif func in (ATEN_FOREACH_MUL_.Tensor, ATEN_FOREACH_MUL_.Scalar):
            for each in first:
                each.mul_(args[1])
            return None
        elif _is_factored(first) and not kwargs:
            if func is aten.linalg_vector_norm.default and args[1:] in ((), (2,)):
                return concatenated(first.content.parts).norm(len(first)).to(first.dtype)
            if func in _SCALINGS and not (isinstance(args[1], Tensor) and args[1].numel() > 1):
                func(
                    first._merged().grad,
                    args[1].reshape(()) if isinstance(args[1], Tensor) else args[1],
                )
                return first
        args, kwargs = tree_map_only(RowGrad, RowGrad.densified, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"RowGrad(size={tuple(self.shape)})"


def _is_factored(grad: Any) -> bool:
    return isinstance(grad, RowGrad) and bool(grad.content.parts) and not grad.content.read_error
