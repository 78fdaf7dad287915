"""The timm entry point of an exported folder whose classifier is a `CosineHashHead`.

The folder has the weights of the model as timm builds it, in which the dropped bias is zero.
"""

import copy
from typing import Any

import timm
from timm.models import register_model
from torch import nn

from lit_shift.wta import CosineHashHead, swap_head
from lit_shift.wta.cosine import COSINE_SETTINGS

NAME = "with_cosine_head"


@register_model
def with_cosine_head(
    pretrained: bool = False,
    base_model: str = "resnet18",
    cosine_heads: dict[str, dict[str, Any]] | None = None,
    **kwargs: Any,
) -> Any:
    """The timm model `base_model`. `cosine_heads` has the settings of each head, by its path."""
    model = timm.create_model(base_model, pretrained=pretrained, **kwargs)
    if kwargs.get("features_only") or not model.num_classes:
        return model
    if not cosine_heads:
        return swap_head(model, cosine=True)
    for path, settings in cosine_heads.items():
        swap_head(model, path, cosine=True, **settings)
    return model


def for_export(model: nn.Module, name: str, arguments: dict[str, Any]) -> tuple[Any, dict]:
    """The model whose weights the folder gets, and the arguments of `with_cosine_head`."""
    plain = copy.deepcopy(model, {id(p): p for p in model.parameters()})
    heads = {path: m for path, m in model.named_modules() if isinstance(m, CosineHashHead)}
    for path, head in heads.items():
        linear = nn.Linear(head.in_features, head.num_classes, head.dropped_bias, device="meta")
        linear.weight = head.weight
        if head.dropped_bias:
            linear.bias = nn.Parameter(head.weight.new_zeros(head.num_classes))
        plain.set_submodule(path, linear)
    settings = {
        path: {key: head.settings[key] for key in COSINE_SETTINGS} for path, head in heads.items()
    }
    return plain, {"base_model": name, **arguments, "cosine_heads": settings}
