"""Shows the `labels` of a Hugging Face model's call to its heads.

Nothing here knows a model by name. Whether its loss shifts the labels cannot be read off a model,
so a position's own label and the next are both forced in: the one that the loss does not use is
one more rival with an exact logit.

The model's `forward` is wrapped, as accelerate wraps it. Hooks would miss PEFT, which calls
`forward` directly, and would not clean up after a KeyboardInterrupt.
"""

import inspect
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from lit_shift.native import runs_elsewhere
from lit_shift.wta.head import ConvHead, Runtime, WTAHashHead, heads_in
from lit_shift.wta.labels import Shown

_IGNORED = -100
_NO_LABELS = (
    "the model was called without `labels`. Trainer withholds them under label_smoothing_factor "
    "and compute_loss_func. Pass them, or call the model inside lit_shift.targets(model, labels)"
)
_NOT_INDICES = "`labels` are not class indices, so the loss may not be a softmax's"
_CACHE = "the model was given a cache, and a call that fills one cannot be checked and repeated"
_NOT_CALLED = (
    "the model did not call it. A loss that reads the layer's weight, as fused ones do, has to "
    "give way to head.loss"
)
_ALTERED = (
    "the model does not return its logits as they are. After a scale, a cap or a bias, the logit "
    "that inactive classes share would give a wrong loss"
)
# The heads whose model has altered their logits. They stay dense.
_altered: weakref.WeakSet[Runtime] = weakref.WeakSet()


def watch_labels(model: nn.Module) -> None:
    """Wraps the `forward` of each Hugging Face model that holds a head and takes labels, once."""
    for module in model.modules():
        if not (hasattr(type(module), "get_output_embeddings") and heads_in(module)):
            continue
        forward = module.forward
        names = list(inspect.signature(forward).parameters)
        if "labels" in names and not hasattr(forward, "shows_labels"):
            wrapped = partial(_forward, module, forward, names.index("labels"))
            vars(update_wrapper(wrapped, forward)).update(shows_labels=True)
            replicate = partial(_replicate, module)
            vars(module).update(forward=wrapped, _replicate_for_data_parallel=replicate)


def _replicate(model: nn.Module) -> nn.Module:
    """A replica of `nn.DataParallel` must not run the original. It gets the plain `forward`."""
    replica = type(model)._replicate_for_data_parallel(model)
    del replica.forward, replica._replicate_for_data_parallel
    return replica


def _forward(model: nn.Module, forward: Callable, place: int, /, *args: Any, **kwargs: Any) -> Any:
    labels: Any = args[place] if place < len(args) else kwargs.get("labels")
    shifted: Any = kwargs.get("shift_labels")
    if labels is None and shifted is None:
        for head in heads_in(model).values() if model.training else ():
            if head.runtime.shown is None and not head.runtime.labelled:
                head._explain_dense(_NO_LABELS)
        return forward(*args, **kwargs)
    heads = list(heads_in(model).values())
    before = [head.runtime.labelled for head in heads]
    try:
        for head in heads:
            head.runtime.labelled = True
        free = [h for h in heads if h.training and h.hashes and h.runtime.shown is None]
        if free and not runs_elsewhere(shifted if labels is None else labels):
            return _train(free, partial(forward, *args, **kwargs), labels, shifted)
        return forward(*args, **kwargs)
    finally:
        for head, labelled in zip(heads, before, strict=True):
            head.runtime.labelled = labelled


@torch.compiler.disable(recursive=False)
def _train(heads: list[WTAHashHead], call: partial, labels: Any, shifted: Any) -> Any:
    """Makes the call hashed where it can, and again if the result shows that to have been wrong."""
    offers = _offers(heads, call, labels, shifted)
    with ExitStack() as stack:
        for offer in offers:
            # Of nested models with labels, the innermost has the first say.
            stack.enter_context(offer.head.register_forward_pre_hook(offer.show, prepend=True))
            stack.enter_context(offer.head.register_forward_hook(offer.keep))
            stack.callback(offer.withdraw)
        output = call()
    if [offer for offer in offers if not offer.confirm(output)]:
        del output, offers
        return _train(heads, call, labels, shifted)
    return output


@torch.compiler.disable
def _offers(heads: list[WTAHashHead], call: partial, labels: Any, shifted: Any) -> list["_Offer"]:
    given = [each for each in (labels, shifted) if each is not None]
    if not all(isinstance(each, Tensor) and not each.is_floating_point() for each in given):
        reason = _NOT_INDICES
    elif any(hasattr(each, "get_seq_length") for each in (*call.args, *call.keywords.values())):
        reason = _CACHE
    else:
        if labels is not None:
            given.append(labels.roll(-1))
        return [_Offer(head, given) for head in heads if head.runtime not in _altered]
    for head in heads:
        head._explain_dense(reason)
    return []


class _Offer:
    """Labels for the first call that a model makes of its head, and the logits that came of them.

    A further call, as for a token further ahead, has other labels, and so is dense.
    """

    def __init__(self, head: WTAHashHead, labels: list[Tensor]) -> None:
        self.head, self.labels, self.samples_seen = head, labels, head.samples_seen
        self.called = self.showing = False
        self.logits: Tensor | None = None
        self.version = 0

    def _channels_last(self, x: Tensor) -> Tensor:
        return x.movedim(-3, -1) if isinstance(self.head, ConvHead) else x

    @torch.compiler.disable
    def show(self, head: WTAHashHead, args: tuple) -> None:
        again, self.called = self.called, True
        if again or head.runtime.shown is not None or not args:
            return
        leading = self._channels_last(args[0]).shape[:-1]
        # One for each row of features, or for each sample where the model pools the logits.
        fitting = [
            labels.flatten().long()
            for labels in self.labels
            if labels.numel() == leading.numel() or labels.shape == leading[:1]
        ]
        if not fitting:
            head._explain_dense(
                f"`labels` of shape {list(self.labels[0].shape)} do not line up with its "
                f"{list(leading)} rows of features. If the loss is a cross-entropy, give "
                "lit_shift.targets a label for each row"
            )
            return
        # Whether a label out of range is ignored or an error is for the model's loss to say.
        valid = [y.masked_fill((y < 0) | (y >= head.num_classes), _IGNORED) for y in fitting]
        head.runtime.shown, self.showing = Shown(valid, _IGNORED), True

    @torch.compiler.disable
    def keep(self, head: WTAHashHead, args: tuple, logits: Tensor) -> None:
        if self.showing:
            self.logits, self.version = logits, _version(logits)
            self.withdraw()

    @torch.compiler.disable
    def withdraw(self) -> None:
        if self.showing:
            self.head.runtime.shown, self.showing = None, False

    @torch.compiler.disable
    def confirm(self, output: Any) -> bool:
        """Whether the model's output stands. If not, the head is dense from now on."""
        head, logits = self.head, self.logits
        if not self.called:
            head._explain_dense(_NOT_CALLED)
        if logits is None or not logits.numel():
            return True
        returned = _tensors(output)
        if _version(logits) == self.version and (
            any(part is logits for part in returned)
            or any(_starts_with_row_of(self._channels_last(logits), part) for part in returned)
        ):
            return True
        _altered.add(head.runtime)
        head.samples_seen, head.runtime.warn_if_dense = self.samples_seen, False
        warnings.warn(f"the swapped head is not hashing, because {_ALTERED}.", stacklevel=2)
        return False


def _tensors(output: Any) -> list[Tensor]:
    if isinstance(output, Mapping):
        output = tuple(output.values())
    parts = output if isinstance(output, tuple | list) else [output]
    return [part for part in parts if isinstance(part, Tensor)]


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


@torch.no_grad()
def _starts_with_row_of(logits: Tensor, returned: Tensor) -> bool:
    """A model may cast, reshape or pick rows. NaN, as after an overflow, proves nothing."""
    if returned.shape[-1:] != logits.shape[-1:] or not returned.numel():
        return False
    row = returned[(0,) * (returned.dim() - 1)].to(logits.device)
    return bool((logits[logits[..., 0] == row[0]] == row).all(-1).any() | row.isnan().any())
