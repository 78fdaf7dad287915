"""One call of a head, from its lazy logits to the gradients of its features and parameters.

`functional/lazy/` has the tensors, and `losses/lazy.py` the losses that are hashed.
"""

import inspect
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lit_shift._torch_private import (
    backward_retains_graph,
    is_compiling_one_graph,
    is_replica,
    is_transforming,
    under_fsdp,
)
from lit_shift.functional.higher_order import Traced, reference_backward
from lit_shift.functional.lazy.grad import LogitGrad, Pick
from lit_shift.functional.lazy.logits import LazyLogits, Lineage
from lit_shift.functional.lazy.weight import HeldWeight, keep_unless_optimized
from lit_shift.native.backend import is_tracing
from lit_shift.wta.layer import Layer
from lit_shift.wta.losses.active import Active
from lit_shift.wta.losses.lazy import in_autograd_function
from lit_shift.wta.parallel.ddp import refuse_fsdp

if TYPE_CHECKING:
    from lit_shift.wta.head import WTAHashHead


def _take(tensor: Tensor, rows: Tensor | None) -> Tensor:
    return tensor if rows is None else tensor.index_select(0, rows)


class Formula:
    """How a pass makes all logits. The graph holds this, and so does not keep the pass alive."""

    def __init__(self, head: "WTAHashHead", features: Tensor) -> None:
        self.layer, self.selector = head.layer, head.selector
        self.margin, self.labels = head.margin if head.training else None, None
        if self.margin and head.labels_for:
            self.labels = head.labels_for(features, head.num_classes)
        self.dtype, self.autocast = self.layer.logits_dtype(), features.device.type
        self.casts = torch.is_autocast_enabled(self.autocast)
        self.traced: Traced | None = None  # of the logits, once built
        self.awaits_backward = False

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        dtype = self.dtype if self.casts and self.dtype.itemsize == 2 else None
        with torch.autocast(self.autocast, dtype, self.casts, cache_enabled=False):
            logits = self.layer.holding(weight, bias).dense(x)
        if self.margin and self.labels is not None:
            logits = self.margin.apply(logits, self.labels)
        return logits.to(self.dtype)


class ForwardPass(HeldWeight):
    """Has its own copy of the features and the bias, which are small."""

    def __init__(self, head: "WTAHashHead", formula: Formula, x: Tensor) -> None:
        self.selector, optimizer = head.selector, head.selector.optimizer
        refuse_fsdp(head, optimizer())
        super().__init__(head.weight, optimizer, under_fsdp(head), bool(head.partition))
        self.formula, self.classes = formula, head.num_classes
        self.is_recorded, self.hashes = torch.is_grad_enabled(), head.hashes and head.training
        self.searcher = None if head.training or formula.casts else head.searcher
        self.shown: list[tuple[Tensor, Tensor, Tensor]] = []  # rows, classes, and their logits
        self.x, self.bias = (t if t is None else t.detach().clone() for t in (x, head.bias))
        # Reentrant checkpointing records nothing at first, and wants the features' gradient later.
        self.needs_grad = [t is not None and t.requires_grad for t in (x, head.weight, head.bias)]
        self.needs_grad[0] |= not self.is_recorded

    def _trace(self, function: Callable[..., Tensor], weight: Tensor, wanted: bool) -> Traced:
        needs_grad = [wanted and each for each in self.needs_grad]
        return Traced(function, (self.x, weight, self.bias), needs_grad)

    def logits(self, reader: str = "") -> Tensor:
        """[rows, classes]. Their graph is kept only while a backward pass may want it."""
        self.announce(reader)
        if self.built is None:
            wanted = self.formula.awaits_backward and self.is_current
            traced = self._trace(self.formula, self.weight_then(), wanted)
            self.built, self.formula.traced = traced.output.detach(), traced if wanted else None
            self.copy = self.overwritten = None
            for rows, classes, values in self.shown:  # or `z == z.max()` could be false everywhere
                self.built.data[rows, classes] = values
        return self.built

    def announce(self, reader: str) -> None:
        if self.built is not None or not self.hashes or self.selector.has_warned:
            return
        self.selector.has_warned, frame, level = True, inspect.currentframe(), 1
        while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("torch", "lit_shift"):
            frame, level = frame.f_back, level + 1
        warnings.warn(
            f"{reader} made the hashed head compute all its logits. They are exact, and cost a "
            "dense forward pass; a loss that is made from them costs a dense backward pass too.",
            stacklevel=level,
        )

    def pick(self, rows: Tensor | None, forced: Tensor, **affine: Any) -> Pick:
        """Draws the active classes of these rows of the features, or of all."""
        formula = self.formula
        drawn: list[Any] = []

        def of_active(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            layer = formula.layer.holding(weight, bias)
            active = layer.active(self.selector, _take(x, rows), forced, **affine)
            if formula.margin and formula.labels is not None:
                active = formula.margin.apply_to_active(active, _take(formula.labels, rows))
            drawn.extend(active[1:])
            return active.logits.to(torch.promote_types(active.logits.dtype, torch.float32))

        traced = self._trace(of_active, self.weight, torch.is_grad_enabled())
        owner = formula if self.is_recorded else self.selector  # else the pass will be made again
        return Pick(Active(traced.output.detach(), *drawn), self.classes, traced, owner)

    def operands(self, rows: Tensor | None) -> tuple[Layer, Tensor]:
        """For a search of these rows, while the weight is current."""
        layer = self.formula.layer.holding(self.parameter, self.bias)
        return layer, _take(self.x, rows).to(self.weight.dtype)

    def show(self, rows: Tensor | None, classes: Tensor) -> Tensor:
        """The logits of [rows, any] classes. All logits will have these very values."""
        layer, x = self.operands(rows)
        values = layer.sparse(x, classes).to(self.formula.dtype)
        rows = torch.arange(len(x), device=x.device) if rows is None else rows
        self.shown.append((rows[:, None], classes, values))
        return values.clone()


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, call: Any, shape: tuple) -> Any:
        ctx.save_for_backward(x, weight, bias)
        ctx.formula = call.formula
        like = torch.empty(shape, dtype=call.formula.dtype, device="meta")
        return LazyLogits.of(like, x.device, lambda: call.logits().view(shape), Lineage(call))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        inputs, formula, needs = ctx.saved_tensors, ctx.formula, ctx.needs_input_grad[:3]
        traced, parts = formula.traced, grad.note if isinstance(grad, LogitGrad) else None
        retain = backward_retains_graph()
        if not retain:
            formula.traced, formula.awaits_backward = None, False
        if needs[1]:
            keep_unless_optimized(formula.layer.weight, formula.selector.optimizer())
        if parts and all(pick.owner in (formula, formula.selector) for pick, _ in parts):
            each = zip(*(pick.traced.grads(values, needs) for pick, values in parts), strict=True)
            return *(g if g is None else sum(more, g) for g, *more in each), None, None
        grad = grad.memory("backward") if isinstance(grad, LogitGrad) else grad
        grad = grad.reshape(len(inputs[0]), grad.size(-1))
        if traced and not torch.is_grad_enabled():
            return *traced.grads(grad, needs), None, None
        return *reference_backward(formula, inputs, grad), None, None


def _is_lazy(head: "WTAHashHead", x: Tensor) -> bool:
    """Never among other kinds of tensor, under `torch.func`, or in `nn.DataParallel`'s threads."""
    settings = head.selector.settings
    if not head.training:
        exact = settings.exact_eval or settings.exact_inference or head.labels_for
        wanted = head.hashes and not exact and (x.is_cpu or settings.scoring == "votes")
    elif torch.is_grad_enabled():
        wanted = any(t is not None and t.requires_grad for t in (x, head.weight, head.bias))
    else:
        wanted = not torch.compiler.is_compiling() and in_autograd_function()
    if not (wanted and (head.hashes or head.margin)) or head.num_classes == 1:
        return False
    if torch.compiler.is_dynamo_compiling():
        return bool(head.margin) or not is_compiling_one_graph()
    plain = all(type(t) in (Tensor, nn.Parameter) for t in (x, head.weight))
    odd = x.is_meta or x.is_nested or x.is_complex() or is_replica(head)
    return plain and not (odd or is_transforming())


def is_plain(head: "WTAHashHead", features: Tensor) -> bool:
    """Whether the call is the dense layer's own, as in a graph that is traced or has no break."""
    if is_tracing(features):
        return True
    head.check_features(features)
    has_labels = head.labels_for and head.training and head.margin
    return not (head.partition or has_labels or _is_lazy(head, features))


@torch.compiler.disable
def head_logits(head: "WTAHashHead", features: Tensor, class_dim: int = -1) -> Tensor:
    """Of features [..., width], for a call that is not plain."""
    x, shape = head.as_rows(features), (*features.shape[:-1], head.num_classes)
    formula = Formula(head, features)
    if _is_lazy(head, x):
        out = _Head.apply(x, head.weight, head.bias, ForwardPass(head, formula, x), shape)
        formula.awaits_backward = out.requires_grad
    else:
        out = formula(x, head.weight, head.bias).view(shape)
    if class_dim == -1:
        return out
    return out.movedim(-1, class_dim).clone(memory_format=torch.contiguous_format)
