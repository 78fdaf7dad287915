"""Tells the heads of a Hugging Face model when it is called with `labels`."""

import inspect
from functools import partial
from typing import Any

from torch import nn

from lit_shift.wta.head import heads_in


def watch_labels(model: nn.Module) -> None:
    """Hooks each Hugging Face model in `model` that holds a head and takes labels, once."""
    for module in model.modules():
        if not (hasattr(module, "get_output_embeddings") and heads_in(module)):
            continue
        names = list(inspect.signature(module.forward).parameters)
        hooks = module._forward_pre_hooks.values()
        if "labels" in names and all(getattr(hook, "func", None) is not _mark for hook in hooks):
            place = names.index("labels")
            module.register_forward_pre_hook(partial(_mark, place, True), with_kwargs=True)
            module.register_forward_hook(
                partial(_mark, place, False), with_kwargs=True, always_call=True
            )


def _mark(place: int, labelled: bool, model: nn.Module, args: tuple, kwargs: dict, *_: Any) -> None:
    labels = args[place] if place < len(args) else kwargs.get("labels")
    if labels is not None:
        for head in heads_in(model).values():
            head.runtime.labelled = labelled
