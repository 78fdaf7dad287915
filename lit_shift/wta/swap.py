"""Finds a model's classifier, and puts a hashed head in its place."""

import copy
import itertools
import re
from typing import Any

from timm.layers import Linear as TimmLinear
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from lit_shift._errors import InputError
from lit_shift._torch_private import has_hooks
from lit_shift.wta.conv import ConvHead
from lit_shift.wta.cosine import COSINE_SETTINGS, CosineHashHead
from lit_shift.wta.head import WTAHashHead
from lit_shift.wta.settings import check_bool

CLASSIFIER_NAMES = {"classifier", "fc", "head", "heads", "last_linear", "lm_head", "score"}
_PLAIN_LAYERS = (nn.Linear, TimmLinear, nn.Conv2d)
# What PEFT, torchtune and other wrappers call LoRA's factors.
_LORA = re.compile(r"lora(_?[ab])?", re.IGNORECASE)


def _is_candidate(layer: nn.Module) -> bool:
    """Whether a head could take its place: a `Linear`, or a plain 1×1 `Conv2d`."""
    if isinstance(layer, nn.Conv2d):
        geometry = (layer.kernel_size, layer.stride, layer.groups)
        return geometry == ((1, 1), (1, 1), 1) and layer.padding in ((0, 0), "same", "valid")
    # Attention reads its output layer's weight, and never calls it.
    return isinstance(layer, nn.Linear) and not isinstance(layer, NonDynamicallyQuantizableLinear)


def _candidates(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in module.modules() if _is_candidate(layer)]


def _check_no_adapter(module: nn.Module) -> None:
    members: dict[str, Any] = dict(module.named_children())
    members.update(module.named_parameters(recurse=False))
    found = [name for name in members if _LORA.fullmatch(name)]
    if (base := members.get("base_layer")) is not None and _is_candidate(base):
        found.append("base_layer")  # in every adapter of PEFT's
    if found:
        raise InputError(
            f"the classifier is wrapped in an adapter such as LoRA (it has {', '.join(found)}), "
            "so no one layer makes its logits. Merge the adapter first, or leave the classifier "
            "out of the adapter's target modules."
        )


def _last_layer(part: nn.Module) -> list[nn.Module]:
    """The last candidate and any beside it, in a part that is the model's classifier."""
    for module in part.modules():
        _check_no_adapter(module)
    # PEFT keeps an unused `original_module` beside the copy that it trains.
    found = [
        (name, layer)
        for name, layer in part.named_modules()
        if _is_candidate(layer) and "original_module" not in name
    ]
    if not found:
        return []
    last_name, last = found[-1]
    parallel = isinstance(part, nn.ModuleList) or "head_dist" in last_name
    others = [
        layer
        for (_, layer), (_, following) in itertools.pairwise(found)
        if _out_features(layer) == _out_features(last)
        and (parallel or _out_features(layer) != _in_features(following))
    ]
    return [*others, last]


def _declared_classifiers(module: nn.Module, parts: list[nn.Module]) -> list[nn.Module]:
    """The layers to swap in a model that has declared these parts, and its auxiliary head."""
    found = [layer for part in parts for layer in _last_layer(part)]
    children = dict(module.named_children())
    # timm does not declare Inception's.
    if found and "AuxLogits" in children:
        lasts = _candidates(children["AuxLogits"])[-1:]
        found += [last for last in lasts if _out_features(last) == _out_features(found[0])]
    return found


def _declared_parts(module: Any) -> list[nn.Module]:
    """The parts that a timm or Hugging Face model calls its classifier."""
    for method in ("get_classifier", "get_output_embeddings"):
        found = getattr(module, method, lambda: None)()
        parts = [
            p for p in (found if isinstance(found, tuple | list) else [found]) if p is not None
        ]
        if parts and all(isinstance(part, nn.Module) for part in parts):
            return parts
    return []


def _find_classifiers(module: nn.Module) -> list[nn.Module]:
    """The layers of `module` that make its logits, or none where that is not clear."""
    if _is_candidate(module):
        return [module]
    if declared := _declared_parts(module):
        return _declared_classifiers(module, declared)
    _check_no_adapter(module)
    children = {name: child for name, child in module.named_children() if _candidates(child)}
    if named := [child for name, child in children.items() if name in CLASSIFIER_NAMES]:
        if len(named) > 1:
            return []
        found = _find_classifiers(named[0]) or _last_layer(named[0])
        auxiliary = [child for name, child in children.items() if name.lower().startswith("aux")]
        lasts = [_candidates(child)[-1] for child in auxiliary]
        return found + [last for last in lasts if _out_features(last) == _out_features(found[0])]
    if isinstance(module, nn.Sequential):
        # Normalisation may follow the classifier, but no layer with a matrix of its own.
        holders = [child for child in module if any(p.dim() > 1 for p in child.parameters())]
        return _find_classifiers(holders[-1]) if holders else []
    return _find_classifiers(*children.values()) if len(children) == 1 else []


def _out_features(layer: Any) -> int:
    return layer.out_channels if isinstance(layer, nn.Conv2d) else layer.out_features


def _in_features(layer: Any) -> int:
    return layer.in_channels if isinstance(layer, nn.Conv2d) else layer.in_features


def _describe_candidates(model: nn.Module) -> str:
    found = [(name, layer) for name, layer in model.named_modules() if _is_candidate(layer)]
    if not found:
        return "It has no Linear and no 1×1 Conv2d."
    lines = [f"\n  {name} ({_out_features(layer)} outputs)" for name, layer in found[-20:]]
    which = f"last 20 of {len(found)} " if len(found) > 20 else ""
    return f"Pass one of its {which}candidates as `path`:{''.join(lines)}"


def _head_for(layer: Any, name: str, cosine: bool, settings: dict[str, Any]) -> WTAHashHead:
    if type(layer) not in _PLAIN_LAYERS or "forward" in vars(layer) or has_hooks(layer):
        raise InputError(
            f"the classifier {name} ({type(layer).__name__}) is subclassed, parametrised, pruned, "
            "lazy or hooked, and a head would lose that. Swap the plain layer first."
        )
    is_conv = isinstance(layer, nn.Conv2d)
    if cosine and is_conv:
        raise InputError(
            f"the classifier {name} is a convolution, and a cosine head needs a Linear"
        )
    if not cosine and (stray := [key for key in COSINE_SETTINGS if key in settings]):
        raise InputError(f"{stray[0]} is a setting of the cosine head; set cosine to true as well")
    kind = CosineHashHead if cosine else ConvHead if is_conv else WTAHashHead
    return kind.from_linear(layer, **settings)


def swap_head(
    model: nn.Module, path: str | None = None, *, cosine: bool = False, **settings: Any
) -> nn.Module:
    """Replaces a model's classifier with a `WTAHashHead` that shares its parameters.

    So ties, dtype, device and existing optimizers hold. Distillation and auxiliary heads are
    swapped with the main one. A head that is already there takes the settings.

    It asks timm's `get_classifier` and Hugging Face's `get_output_embeddings`, and then looks for a
    child with a usual name such as `fc`, the end of an `nn.Sequential`, or a wrapper's only model.
    There it takes the last `Linear` or 1×1 `Conv2d`. A model that adds or pools its logits reads
    them all, and so trains densely: for DeiT and LeViT, call `set_distilled_training(True)` and
    give each output a loss.

    Args:
        model: Changed in place, unless it is itself the layer.
        path: The layer's name in `model.named_modules()`, or that of a module which ends in it.
        cosine: Whether the head is a `CosineHashHead`. It drops the layer's bias.
        **settings: As for that kind of head.

    Returns:
        The model; or the head, if `model` was itself the layer.

    Raises:
        ValueError: The classifier cannot be found; or it is subclassed, hooked, or in an adapter
            such as LoRA; or a setting is wrong. The model is then as it was.
    """
    check_bool("cosine", cosine)
    try:
        part = model if path is None else model.get_submodule(path)
    except AttributeError as error:
        raise InputError(
            f"the model has no module {path!r}. {_describe_candidates(model)}"
        ) from error
    layers = _find_classifiers(part)
    if not layers:
        where = "the model" if path is None else repr(path)
        raise InputError(
            f"cannot tell which layer of {where} is the classifier. {_describe_candidates(model)}"
        )
    occurrences = [(n, m) for n, m in model.named_modules(remove_duplicate=False) if m in layers]
    heads: dict[nn.Module, nn.Module] = {}
    for name, layer in occurrences:
        steps = name.split(".")
        for depth in range(len(steps)):
            _check_no_adapter(model.get_submodule(".".join(steps[:depth])))
        if isinstance(layer, WTAHashHead):
            if cosine and not isinstance(layer, CosineHashHead):
                raise InputError(
                    f"the classifier {name} is a plain head already; swap the dense layer"
                )
            copy.copy(layer).configure(**settings)  # raises before anything has changed
            heads[layer] = layer
        else:
            heads[layer] = _head_for(layer, name, cosine, settings)
    for name, layer in occurrences:
        if isinstance(layer, WTAHashHead):
            layer.configure(**settings)
        elif name:
            model.set_submodule(name, heads[layer])
    return heads.get(model, model)
