"""The functions of lazy logits that need only the active classes.

They are `cross_entropy`; and after `log_softmax`, `nll_loss`, a `gather` of one class for each row,
the sum or mean over the classes that smoothing adds to those two, and the sum of a product with
soft targets over them. Each handler declines what it does not know, which then is exact.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_shift._torch_private import is_forward_grad_enabled
from lit_shift.functional.higher_order import keeping_own_tensors
from lit_shift.functional.lazy.grad import Entries
from lit_shift.functional.lazy.logits import LazyLogits
from lit_shift.wta.losses.active import Active, at_classes, estimate_dot, estimate_mean
from lit_shift.wta.losses.labels import class_indices, soft_labels
from lit_shift.wta.losses.margin import NEEDS_INDICES
from lit_shift.wta.losses.softmax import CrossEntropy, in_loss_dtype

NEEDS_TARGETS = (
    "a margin needs the labels ahead of any loss but cross_entropy of the logits as the head gave "
    "them. Call the model inside lit_shift.targets(model, labels), with the loss's labels"
)


def in_autograd_function() -> bool:
    """As in the first pass of reentrant checkpointing, which trains though it records nothing."""
    return not (is_forward_grad_enabled() or torch.is_inference_mode_enabled())


def _handles(*functions: Callable) -> Callable:
    def register(handler: Callable) -> Callable:
        LazyLogits.handlers.update(dict.fromkeys(functions, handler))
        return handler

    return register


def _has_classes_on(logits: Any, dim: Any) -> bool:
    own = logits.class_dim() if isinstance(logits, LazyLogits) and type(dim) is int else None
    return own is not None and dim in (own, own - logits.dim())


def _pending_margin(logits: Any) -> Any:
    """The margin of a head that was not given its labels."""
    formula = isinstance(logits, LazyLogits) and logits.note and logits.note.source.formula
    return formula.margin if formula and formula.labels is None else None


def _trains(logits: LazyLogits) -> bool:
    return (torch.is_grad_enabled() and logits.requires_grad) or in_autograd_function()


def _hashable(logits: Any, dim: Any, normalised: bool = True) -> bool:
    """Whether a loss of them is hashed. One that no gradient will come from is exact."""
    if not (_has_classes_on(logits, dim) and _trains(logits)):
        return False
    note = logits.note
    if note.has("weigh") or (normalised and not note.has("log_softmax")):
        return False
    if normalised and _pending_margin(logits):
        raise ValueError(NEEDS_TARGETS)
    return note.source.hashes and note.source.is_current


def _last(tensor: Tensor, dim: Any) -> Any:
    return tensor if dim % tensor.dim() == tensor.dim() - 1 else tensor.movedim(dim, -1)


def _settings(logits: LazyLogits) -> Any:
    return logits.note.source.selector.settings


def _draw(logits: LazyLogits, dim: int, forced: Tensor) -> Active:
    """Draws active classes, and gives their values as [rows, active]."""
    logits = _last(logits, dim)
    pick = logits.note.source.pick(logits.flat_rows(), forced, **logits.note.affine())
    return pick.active._replace(logits=Entries.apply(logits, pick))


def _at_labels(log_probs: LazyLogits, dim: int, labels: Tensor) -> Tensor:
    """[rows, 1]. The draw stays with the tensor, for the sum that smoothing takes next."""
    active = _draw(log_probs, dim, labels)
    vars(log_probs)["drawn"] = log_probs.cell.recipe, active
    return active.logits.gather(1, active.positions(labels).clamp_(min=0))


def _soft_draw(logits: LazyLogits, dim: int, target: Tensor, *lowest: Tensor) -> tuple:
    """The active values, and the targets as rows."""
    classes = logits.size(dim)
    rows, room = _last(target, dim).reshape(-1, classes), _settings(logits).active_count(1, classes)
    forced, probabilities = soft_labels(rows, room, *lowest)
    return _draw(logits, dim, forced), probabilities


@_handles(F.cross_entropy, F.nll_loss)
def _cross_entropy(func: Callable, logits: Any, target: Tensor, **options: Any) -> Any:
    """torch passes all options by name."""
    dim, is_nll = min(logits.dim() - 1, 1), func is F.nll_loss
    leading = torch.Size(size for d, size in enumerate(logits.shape) if d != dim)
    is_soft = target.is_floating_point() and target.shape == logits.shape and not is_nll
    is_hard = target.dtype in (torch.int64, torch.uint8) and target.shape == leading
    legacy = options.get("size_average") is not None or options.get("reduce") is not None
    if not (isinstance(logits, LazyLogits) and (is_soft or is_hard)):
        return NotImplemented
    margin = None if is_nll else _pending_margin(logits)
    if margin and (is_soft or logits.note.steps or not _has_classes_on(logits, dim)):
        raise ValueError(NEEDS_INDICES if is_soft else NEEDS_TARGETS)
    hashed = _hashable(logits, dim, is_nll) and not (legacy or target.requires_grad)
    if not (hashed or margin) or target.device != logits.device:
        return NotImplemented
    weight, smoothing = options.get("weight"), options.get("label_smoothing", 0.0)
    criterion = CrossEntropy(logits.size(dim), leading, weight, options["reduction"], smoothing)
    labels = target if is_soft else criterion.labels(target, None, options["ignore_index"])
    if margin and not hashed:
        lowered = margin.apply(_last(logits, dim).reshape(-1, criterion.classes), labels)
        lowered = lowered.to(logits.dtype).view(*leading, criterion.classes)
        return func(lowered.movedim(-1, dim), target, **options)
    with keeping_own_tensors():
        if is_soft:
            loss = criterion.soft_loss(*_soft_draw(logits, dim, target))
        elif is_nll:
            loss = criterion.hard_loss(-_at_labels(logits, dim, labels), None, labels)
        else:
            active = _draw(logits, dim, labels)
            active = margin.apply_to_active(active, labels) if margin else active
            nll = criterion.estimated_nll(active, labels, bool(_settings(logits).num_sampled))
            loss = criterion.hard_loss(*nll, labels)
    return in_loss_dtype(loss, logits)


@_handles(torch.gather, Tensor.gather)
def _gather(_: Any, input: Any = None, dim: Any = None, index: Any = None, **other: Any) -> Any:
    if other or type(index) is not Tensor or not _has_classes_on(input, dim):
        return NotImplemented
    one_for_each_row = input.narrow(dim, 0, 1).shape, torch.int64, input.device
    if (index.shape, index.dtype, index.device) != one_for_each_row or not _hashable(input, dim):
        return NotImplemented
    with keeping_own_tensors():
        labels = class_indices(index.reshape(-1, 1), input.size(dim), None)
        return _at_labels(input, dim, labels).to(input.dtype).view(index.shape)


@_handles(torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__)
def _mul(func: Callable, *args: Any, **kwargs: Any) -> Any:
    """A product with soft targets remembers the log-probabilities."""
    product = func(*args, **kwargs)
    note = product.note if isinstance(product, LazyLogits) and len(args) == 2 else None
    if note and note.has("weigh"):
        log_probs, target = args if isinstance(args[0], LazyLogits) else args[::-1]
        if not target.requires_grad:
            vars(product)["factor"] = log_probs.cell.recipe, log_probs
    return product


def _soft_sums(log_probs: LazyLogits, dim: int, target: Tensor, sums: Tensor) -> Any:
    """Weights of both signs are no soft targets, as a CPU can tell without a wait."""
    lowest, sums = target.amin(dim).reshape(-1, 1), sums.flatten()
    if target.is_cpu and (lowest < 0).any():
        return None
    active, rows = _soft_draw(log_probs, dim, target, lowest)
    targets = at_classes(rows, active.classes)
    return estimate_dot(active.logits, targets, sums.abs(), active.log_weights) * sums.sign()


@_handles(torch.sum, Tensor.sum, torch.mean, Tensor.mean)
def _sum(
    func: Callable, input: Any = None, dim: Any = None, keepdim: bool = False, **other: Any
) -> Any:
    notes: Any = getattr(input, "__dict__", {})
    recipe, held = notes.get("drawn", notes.get("factor", (None, None)))
    log_probs, dtype = held if "factor" in notes else input, other.pop("dtype", None)
    if other or not (recipe and _has_classes_on(input, dim) and log_probs.cell.recipe is recipe):
        return NotImplemented
    if not _hashable(log_probs, dim):
        return NotImplemented
    with keeping_own_tensors():
        classes, has_draws = input.size(dim), bool(_settings(input).num_sampled)
        if "drawn" in notes:
            sums = classes * estimate_mean(held.logits, held.log_weights, classes, has_draws)
        elif (sums := _soft_sums(log_probs, dim, *input.note.steps[-1][1])) is None:
            return NotImplemented
    sums = sums / classes if func in (torch.mean, Tensor.mean) else sums
    return func(sums.view(input.narrow(dim, 0, 1).shape).to(dtype or input.dtype), dim, keepdim)
