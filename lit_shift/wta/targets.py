"""Shows a batch's labels to the heads inside a model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn

from lit_shift.wta.head import heads_in
from lit_shift.wta.labels import Shown


@contextmanager
def targets(
    model: nn.Module, labels: Tensor | Sequence[Tensor], *, ignore_index: int = -100
) -> Iterator[None]:
    """Inside, each head of `model` that is in training mode hashes, with these labels forced in.

    A head in eval mode is exact here, whatever its `exact_eval`.

    Args:
        model: A head, or a module that holds some.
        labels: Class indices; or several such tensors, as for mixup; or floating-point targets
            of shape [..., num_classes]. Those force in every label, up to half of `num_active`. A
            multi-hot target with more is an error; a wider distribution forces its likeliest eight.
        ignore_index: This label forces nothing.
    """
    given = list(labels) if isinstance(labels, Sequence) else [labels]
    if not given or not all(isinstance(each, Tensor) for each in given):
        raise TypeError(f"labels must be a tensor or a tuple of them, got {type(labels).__name__}")
    heads = heads_in(model).values()
    before = [(head.runtime, head.runtime.shown) for head in heads]
    if not before:
        raise ValueError("the model has no WTAHashHead; call lit_shift.swap_head(model) first")
    for runtime, _ in before:
        runtime.shown = Shown(given, ignore_index)
    try:
        yield
        for head in heads:
            if not head.runtime.called:
                head._explain_dense(
                    "the model did not call it under `targets`. A loss that reads the layer's "
                    "weight, as fused ones do, has to give way to head.loss"
                )
    finally:
        for runtime, shown in before:
            runtime.shown = shown
