"""Gives the `labels` of a Hugging Face model's call to its heads.

Nothing here knows a model by name. Whether its loss shifts the labels cannot be read off a model,
so a position's own label and the next are both forced: the one that the loss does not use is
one more negative with an exact logit.

The model's `forward` is wrapped, as accelerate wraps it. Hooks would miss PEFT, which calls
`forward` directly, and would not clean up after a KeyboardInterrupt.
"""

import inspect
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from lit_shift.native import is_tracing
from lit_shift.wta.dense_warning import NOT_CALLED
from lit_shift.wta.head import WTAHashHead, heads_in
from lit_shift.wta.index import version_of
from lit_shift.wta.labels import PADDING, Targets

# Why a head is not hashing.
_NO_LABELS = (
    "the model was called without `labels`. Trainer withholds them under label_smoothing_factor "
    "and compute_loss_func. Pass them, or call the model inside lit_shift.targets(model, labels)"
)
_NOT_INDICES = "`labels` are not class indices, so the loss may not be a softmax's"
_CACHE = "the model was given a cache, and a call that fills one cannot be checked and repeated"
_ALTERED = (
    "the model does not return its logits as they are. After a scale, a cap or a bias, the logit "
    "that inactive classes share would give a wrong loss"
)
# The heads whose model has altered their logits.
_kept_dense: weakref.WeakSet[WTAHashHead] = weakref.WeakSet()


def route_labels_to_heads(model: nn.Module) -> None:
    """Wraps the `forward` of each Hugging Face model that holds a head and takes labels, once."""
    for module in model.modules():
        if not (hasattr(type(module), "get_output_embeddings") and heads_in(module)):
            continue
        forward = module.forward
        names = list(inspect.signature(forward).parameters)
        if "labels" in names and not hasattr(forward, "routes_labels"):
            wrapped = partial(_forward, module, forward, names.index("labels"))
            vars(update_wrapper(wrapped, forward)).update(routes_labels=True)
            replicate = partial(_replicate, module)
            vars(module).update(forward=wrapped, _replicate_for_data_parallel=replicate)


def _replicate(model: nn.Module) -> nn.Module:
    """A replica of `nn.DataParallel` must not run the original. It gets the plain `forward`."""
    replica = type(model)._replicate_for_data_parallel(model)
    del replica.forward, replica._replicate_for_data_parallel
    return replica


def _labels_argument(position: int, args: tuple, kwargs: dict[str, Any]) -> Any:
    return args[position] if position < len(args) else kwargs.get("labels")


def _forward(
    model: nn.Module, forward: Callable, position: int, /, *args: Any, **kwargs: Any
) -> Any:
    """Stands in for `model.forward`, in whose arguments `labels` has this position."""
    labels = _labels_argument(position, args, kwargs)
    shifted: Any = kwargs.get("shift_labels")
    if labels is None and shifted is None:
        for head in heads_in(model).values() if model.training else ():
            if head.target_scope.targets is None and not head.target_scope.in_model_loss:
                head.dense_warning.warn_once(head, _NO_LABELS)
        return forward(*args, **kwargs)
    heads = list(heads_in(model).values())
    if any(h.training and h.has_margin and h.target_scope.targets is None for h in heads):
        raise ValueError(
            "a margin needs the very labels that the loss uses, and a model may shift its own; "
            "call it inside lit_shift.targets(model, labels)"
        )
    previous = [head.target_scope.in_model_loss for head in heads]
    try:
        for head in heads:
            head.target_scope.set_in_model_loss(True)
        waiting = [h for h in heads if h.training and h.hashes and h.target_scope.targets is None]
        if waiting and not is_tracing(shifted if labels is None else labels):
            return _call_hashed(waiting, partial(forward, *args, **kwargs), labels, shifted)
        return forward(*args, **kwargs)
    finally:
        for head, flag in zip(heads, previous, strict=True):
            head.target_scope.set_in_model_loss(flag)


def _mark(
    position: int, entering: bool, model: nn.Module, args: tuple, kwargs: dict, *_: Any
) -> None:
    """The forward hooks of a model that an earlier release pickled. They keep its loss exact."""
    if _labels_argument(position, args, kwargs) is not None:
        for head in heads_in(model).values():
            head.target_scope.set_in_model_loss(entering)


@torch.compiler.disable(recursive=False)
def _call_hashed(heads: list[WTAHashHead], call: partial, labels: Any, shifted: Any) -> Any:
    """Calls the model with its heads hashing, and again densely if it has altered their logits."""
    hooks = _label_hooks(heads, call, labels, shifted)
    with ExitStack() as stack:
        for each in hooks:
            # Of nested models with labels, the innermost has the first say.
            stack.enter_context(each.head.register_forward_pre_hook(each.before, prepend=True))
            stack.enter_context(each.head.register_forward_hook(each.after))
            stack.callback(each.close)
        output = call()
    if [each for each in hooks if not each.accept(output)]:
        del output, hooks
        return _call_hashed(heads, call, labels, shifted)
    return output


@torch.compiler.disable
def _label_hooks(
    heads: list[WTAHashHead], call: partial, labels: Any, shifted: Any
) -> list["_LabelHooks"]:
    """One for each head that can hash in this call."""
    candidates = [each for each in (labels, shifted) if each is not None]
    if not all(isinstance(each, Tensor) and not each.is_floating_point() for each in candidates):
        reason = _NOT_INDICES
    elif any(hasattr(each, "get_seq_length") for each in (*call.args, *call.keywords.values())):
        reason = _CACHE
    else:
        if labels is not None:
            candidates.append(labels.roll(-1))
        return [_LabelHooks(head, candidates) for head in heads if head not in _kept_dense]
    for head in heads:
        head.dense_warning.warn_once(head, reason)
    return []


class _LabelHooks:
    """Gives labels to the first call that a model makes of its head, and keeps that call's logits.

    A further call, as for a token further ahead, has other labels, and so is dense.
    """

    def __init__(self, head: WTAHashHead, labels: list[Tensor]) -> None:
        self.head, self.labels, self.samples_seen_before = head, labels, head.samples_seen
        self.called = False
        self.scope: ExitStack | None = None  # open while the head has the labels
        self.logits: Tensor | None = None
        self.logits_version = 0

    @torch.compiler.disable
    def before(self, head: WTAHashHead, args: tuple) -> None:
        called_before, self.called = self.called, True
        if called_before or head.target_scope.targets is not None or not args:
            return
        leading = head.channels_last(args[0]).shape[:-1]
        # One for each row of features, or for each sample where the model pools the logits.
        fitting = [
            labels.flatten().long()
            for labels in self.labels
            if labels.numel() == leading.numel() or labels.shape == leading[:1]
        ]
        if not fitting:
            head.dense_warning.warn_once(
                head,
                f"`labels` of shape {list(self.labels[0].shape)} do not line up with its "
                f"{list(leading)} rows of features. If the loss is a cross-entropy, give "
                "lit_shift.targets a label for each row",
            )
            return
        # Whether a label out of range is ignored or an error is for the model's loss to say.
        valid = [y.masked_fill((y < 0) | (y >= head.num_classes), PADDING) for y in fitting]
        self.scope = ExitStack()
        self.scope.enter_context(head.target_scope.using(Targets(valid)))

    @torch.compiler.disable
    def after(self, head: WTAHashHead, args: tuple, logits: Tensor) -> None:
        if self.scope:
            self.logits, self.logits_version = logits, version_of(logits)
            self.close()

    @torch.compiler.disable
    def close(self) -> None:
        if self.scope:
            self.scope.close()
            self.scope = None

    @torch.compiler.disable
    def accept(self, output: Any) -> bool:
        """Whether the model's output has the head's logits. If not, it is dense from now on."""
        head, logits = self.head, self.logits
        if not self.called:
            head.dense_warning.warn_once(head, NOT_CALLED)
        if logits is None or not logits.numel():
            return True
        returned = _tensors_in(output)
        if version_of(logits) == self.logits_version and (
            any(part is logits for part in returned)
            or any(_starts_with_row_of(head.channels_last(logits), part) for part in returned)
        ):
            return True
        _kept_dense.add(head)
        head.samples_seen = self.samples_seen_before
        head.dense_warning.warn(_ALTERED)
        return False


def _tensors_in(output: Any) -> list[Tensor]:
    if isinstance(output, Mapping):
        output = tuple(output.values())
    parts = output if isinstance(output, tuple | list) else [output]
    return [part for part in parts if isinstance(part, Tensor)]


@torch.no_grad()
def _starts_with_row_of(logits: Tensor, returned: Tensor) -> bool:
    """Whether the first row of `returned` is one of `logits`, which a model may cast or reshape.

    NaN, as after an overflow, proves nothing, and so passes.
    """
    if returned.shape[-1:] != logits.shape[-1:] or not returned.numel():
        return False
    row = returned[(0,) * (returned.dim() - 1)].to(logits.device)
    return bool((logits[logits[..., 0] == row[0]] == row).all(-1).any() | row.isnan().any())
