"""Takes the features that a model would hand to its head."""

from contextlib import suppress

from torch import Tensor, nn

from lit_shift.wta.head import WTAHashHead


class _Reached(Exception):
    """Ends the model's forward pass at the head."""


def features_for(head: WTAHashHead, model: nn.Module, inputs: Tensor) -> Tensor:
    """Runs `model` up to `head`. Unlike `pre_logits`, this is right wherever the head sits."""
    found = []

    def stop(_: nn.Module, args: tuple) -> None:
        found.append(args[0])
        raise _Reached

    with head.register_forward_pre_hook(stop), suppress(_Reached):
        model(inputs)
    if not found:
        raise ValueError("the model's forward pass does not call its head")
    return found[0]
