"""Tells the user, once, why a swapped head trains without hashing."""

import warnings
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from lit_shift.wta.head import WTAHashHead

NO_TARGETS = (
    "it was not shown the labels. Call the model inside lit_shift.targets(model, labels), or add "
    "WTAHashCallback"
)
NOT_CALLED = (
    "the model did not call it. A loss that reads the layer's weight, as fused ones do, has to "
    "give way to head.loss"
)


class DenseWarning:
    """One for each head. It is silent until `enable`, which `swap_head` calls."""

    def __init__(self) -> None:
        self._pending = self._head_was_called = False

    def enable(self) -> None:
        self._pending = True

    def note_call(self) -> None:
        self._head_was_called = True

    def warn(self, reason: str) -> None:
        """Warns now, and silences the other methods."""
        self._pending = False
        warnings.warn(f"the swapped head is not hashing, because {reason}.", stacklevel=3)

    def warn_once(self, head: "WTAHashHead", reason: str = "") -> None:
        """Warns if the head is being trained, and has yet to hash a step.

        Where the head's size or mode is the cause, that is named in place of `reason`.
        """
        if torch.compiler.is_compiling() or head.samples_seen or not self._pending:
            return
        if not (torch.is_grad_enabled() and (head.training or head.weight.requires_grad)):
            return
        if not head.hashes:
            reason = (
                f"{head.num_classes} classes of {head.in_features} features are too few for "
                "hashing to pay. Set num_active to hash all the same"
            )
        elif not head.training:
            reason = "it is in eval mode, as from_pretrained leaves a model. Call model.train()"
        self.warn(reason)

    def warn_if_never_called(self, head: "WTAHashHead") -> None:
        if not self._head_was_called:
            self.warn_once(head, NOT_CALLED)
