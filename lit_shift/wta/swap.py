"""Finds a model's classifier, and puts a hashed head in its place."""

from typing import Any

from timm.layers import Linear as TimmLinear
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from lit_shift._errors import InputError
from lit_shift.wta.head import ConvHead, WTAHashHead

NAMES = {"classifier", "fc", "head", "heads", "last_linear", "lm_head", "score"}
_PLAIN = (nn.Linear, TimmLinear, nn.Conv2d)


def _is_candidate(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Conv2d):
        geometry = (layer.kernel_size, layer.stride, layer.groups)
        return geometry == ((1, 1), (1, 1), 1) and layer.padding in ((0, 0), "same", "valid")
    # Attention reads its output layer's weight, and never calls it.
    return isinstance(layer, nn.Linear) and not isinstance(layer, NonDynamicallyQuantizableLinear)


def _candidates(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in module.modules() if _is_candidate(layer)]


def _declared(module: Any) -> list[nn.Module]:
    """The parts that a timm or Hugging Face model calls its classifier."""
    for method in ("get_classifier", "get_output_embeddings"):
        found = getattr(module, method, lambda: None)()
        parts = [
            p for p in (found if isinstance(found, tuple | list) else [found]) if p is not None
        ]
        if parts and all(isinstance(part, nn.Module) for part in parts):
            return parts
    return []


def _classifiers(module: nn.Module) -> list[nn.Module]:
    """Empty where it is not clear. Within a part known to be the classifier, the last layer is."""
    if _is_candidate(module):
        return [module]
    if declared := _declared(module):
        return [layer for part in declared for layer in _candidates(part)[-1:]]
    children = {name: child for name, child in module.named_children() if _candidates(child)}
    if named := [child for name, child in children.items() if name in NAMES]:
        if len(named) > 1:
            return []
        found = _classifiers(named[0]) or _candidates(named[0])[-1:]
        auxiliary = [child for name, child in children.items() if name.lower().startswith("aux")]
        lasts = [_candidates(child)[-1] for child in auxiliary]
        return found + [last for last in lasts if _outputs(last) == _outputs(found[0])]
    if isinstance(module, nn.Sequential):
        # Normalisation may follow the classifier, but no layer with a matrix of its own.
        holders = [child for child in module if any(p.dim() > 1 for p in child.parameters())]
        return _classifiers(holders[-1]) if holders else []
    return _classifiers(*children.values()) if len(children) == 1 else []


def _outputs(layer: Any) -> int:
    return layer.out_channels if isinstance(layer, nn.Conv2d) else layer.out_features


def _listing(model: nn.Module) -> str:
    found = [(name, layer) for name, layer in model.named_modules() if _is_candidate(layer)]
    if not found:
        return "It has no Linear and no 1×1 Conv2d."
    lines = [f"\n  {name} ({_outputs(layer)} outputs)" for name, layer in found[-20:]]
    which = f"last 20 of {len(found)} " if len(found) > 20 else ""
    return f"Pass one of its {which}candidates as `path`:{''.join(lines)}"


def _head_for(layer: Any, name: str, settings: dict[str, Any]) -> WTAHashHead:
    hooks = (layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks)
    if type(layer) not in _PLAIN or "forward" in vars(layer) or any(hooks):
        raise InputError(
            f"the classifier {name} ({type(layer).__name__}) is subclassed, parametrised, pruned, "
            "lazy or hooked, and a head would lose that. Swap the plain layer first."
        )
    return (ConvHead if isinstance(layer, nn.Conv2d) else WTAHashHead).from_linear(
        layer, **settings
    )


def swap_head(model: nn.Module, path: str | None = None, **settings: Any) -> nn.Module:
    """Replaces the classifier with a `WTAHashHead` that has its very parameters; returns the model.

    Distillation and auxiliary heads are swapped with the main one. A head that is already there
    takes the settings. After an error the model is as it was.

    Args:
        model: Changed in place, unless it is itself the layer.
        path: The layer's name in `model.named_modules()`, or that of a module which ends in it.
        settings: The head's.
    """
    try:
        layers = _classifiers(model if path is None else model.get_submodule(path))
    except AttributeError as error:
        raise InputError(f"the model has no module {path!r}. {_listing(model)}") from error
    if not layers:
        where = "the model" if path is None else repr(path)
        raise InputError(f"cannot tell which layer of {where} is the classifier. {_listing(model)}")
    places = [(n, m) for n, m in model.named_modules(remove_duplicate=False) if m in layers]
    heads: dict[nn.Module, nn.Module] = {}
    for name, layer in places:
        if isinstance(layer, WTAHashHead):
            type(layer).from_linear(layer, **{**layer._given, **settings})  # raises, or else fits
        heads[layer] = layer if isinstance(layer, WTAHashHead) else _head_for(layer, name, settings)
    for name, layer in places:
        if isinstance(layer, WTAHashHead):
            layer.configure(**settings)
        elif name:
            model.set_submodule(name, heads[layer])
    return heads.get(model, model)
