"""Gives a batch's labels to the heads whose margins need them ahead of the loss."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from lit_shift.wta.head import heads_in
from lit_shift.wta.losses.labels import class_indices
from lit_shift.wta.losses.margin import NEEDS_INDICES


def _per_row(labels: Tensor, leading: torch.Size) -> Tensor:
    """Where a head comes before the pooling, a sample has many rows."""
    if labels.numel() == leading.numel():
        return labels.flatten()
    if labels.shape != leading[: labels.dim()]:
        raise ValueError(
            f"labels of shape {list(labels.shape)} do not fit features with the leading "
            f"dimensions {list(leading)}"
        )
    return labels.flatten().repeat_interleave(leading[labels.dim() :].numel())


@contextmanager
def targets(
    model: nn.Module, labels: Tensor | Sequence[Tensor], *, ignore_index: int = -100
) -> Iterator[None]:
    """A context in which a training `CosineHashHead` puts its margins into the logits themselves.

    Margins need it before any loss but `cross_entropy` of the logits as the head gave them. A head
    in eval mode is exact here, whatever its `exact_eval`. Other heads are not affected.

    Without this context, a loss that would be hashed is an error, and others get the plain cosines.
    `Classifier` and `WTAHashCallback` enter it for you. Under activation checkpointing, run the
    backward pass inside it too.

    Args:
        model: A head, or a module that holds some.
        labels: The class indices that the loss uses, or several such tensors, as for mixup.
        ignore_index: This label gets no margin.

    Raises:
        TypeError: `labels` is neither a tensor nor a sequence of tensors.
        ValueError: The model has no head. In the forward pass of a head with margins: the labels
            are not class indices, or do not fit the features.
    """
    tensors = list(labels) if isinstance(labels, Sequence) else [labels]
    if not tensors or not all(isinstance(each, Tensor) for each in tensors):
        raise TypeError(f"labels must be a tensor or a tuple of them, got {type(labels).__name__}")

    def columns(features: Tensor, classes: int) -> Tensor:
        if any(each.is_floating_point() for each in tensors):
            raise ValueError(NEEDS_INDICES)
        indices = (class_indices(y.to(features.device), classes, ignore_index) for y in tensors)
        return torch.stack([_per_row(each, features.shape[:-1]) for each in indices], 1)

    with ExitStack() as stack:
        for head in heads_in(model, required=True).values():
            stack.callback(setattr, head, "labels_for", head.labels_for)
            head.labels_for = columns
        yield
