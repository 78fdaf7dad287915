"""Gives a batch's labels to the heads inside a model."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from lit_shift.wta.head import WTAHashHead, heads_in
from lit_shift.wta.labels import Targets


@contextmanager
def targets(
    model: nn.Module, labels: Tensor | Sequence[Tensor], *, ignore_index: int = -100
) -> Iterator[None]:
    """A context in which each head in training mode hashes, with these labels always active.

    A head in eval mode is exact here, whatever its `exact_eval`. Give it the labels that the loss
    uses: for a causal language model, the shifted ones.

    Args:
        model: A head, or a module that holds some.
        labels: Class indices; or several such tensors, as for mixup; or floating-point targets
            of shape [..., num_classes]. Those activate every class above the row's lowest value,
            up to half of `num_active` or eight, whichever is more. A distribution over more
            classes, such as a teacher's, activates its eight likeliest.
        ignore_index: This label activates nothing.

    Raises:
        TypeError: `labels` is neither a tensor nor a sequence of tensors.
        ValueError: The model has no head. In the forward pass: the labels do not fit the features,
            or a multi-hot target has too many. In the backward pass: the loss favours a class
            whose index was not given.
    """
    tensors = list(labels) if isinstance(labels, Sequence) else [labels]
    if not tensors or not all(isinstance(each, Tensor) for each in tensors):
        raise TypeError(f"labels must be a tensor or a tuple of them, got {type(labels).__name__}")
    with using_targets(heads_in(model, required=True).values(), Targets(tensors, ignore_index)):
        yield


@contextmanager
def using_targets(heads: Collection[WTAHashHead], batch: Targets) -> Iterator[None]:
    with ExitStack() as stack:
        for head in heads:
            stack.enter_context(head.target_scope.using(batch))
        yield
        for head in heads:
            head.dense_warning.warn_if_never_called(head)
