"""What timm has from 1.0.31 on, for the earlier releases too. `make test` runs the oldest."""

import json
from pathlib import Path
from typing import Any

import timm.models
from torch import nn

KNOWS_INPUTS = hasattr(timm.models, "get_model_input_config")


def create_model(name: str, **options: Any) -> Any:
    """`timm.create_model`, of a model whose `input_config` follows its arguments."""
    model: Any = timm.create_model(name, **options)
    if KNOWS_INPUTS or not hasattr(model, "pretrained_cfg"):
        return model
    given, config = resolve_arguments(name, **options), model.pretrained_cfg
    channels, *size = config["input_size"]
    embedding = getattr(model, "patch_embed", None)
    fixed = getattr(embedding, "strict_img_size", config["fixed_input_size"])
    fixed = fixed and not given.get("dynamic_img_size") and given.get("strict_img_size", True)
    if fixed and (own := given.get("img_size")):
        size = [own, own] if isinstance(own, int) else own
    config.update(input_size=(given.get("in_chans", channels), *size), fixed_input_size=fixed)
    return model


def input_config(model: nn.Module) -> dict[str, Any]:
    """The `input_size` of a sample, and whether the model takes no other: `fixed_input_size`."""
    if KNOWS_INPUTS:
        return timm.models.get_model_input_config(model)
    config = getattr(model, "pretrained_cfg", {})
    channels, *size = config.get("input_size", (3, 224, 224))
    return {
        "input_size": (getattr(model, "in_chans", channels), *size),
        "fixed_input_size": config.get("fixed_input_size", False),
    }


def resolve_arguments(name: str, **options: Any) -> dict[str, Any]:
    """The arguments of `create_model`, with the `model_name` and `pretrained_cfg` of its source."""
    if KNOWS_INPUTS:
        return timm.models.resolve_model_input_args(name, **options)
    options = {key: value for key, value in options.items() if value is not None}
    config, overlay = (options.pop(k, None) for k in ("pretrained_cfg", "pretrained_cfg_overlay"))
    source, place = timm.models.parse_model_name(name)
    if source == "hf-hub":
        config, name, implied = timm.models.load_model_config_from_hf(
            place, options.get("cache_dir")
        )
    elif source:
        stored = json.loads(Path(place, "config.json").read_text("utf-8"))
        name, implied = stored["architecture"], stored.get("model_args") or {}
        own = ("num_classes", "label_names", "label_descriptions")
        config = stored["pretrained_cfg"] | {key: stored[key] for key in own if key in stored}
    else:
        (name, tag), implied = timm.models.split_model_name_tag(place), {}
        config = config or tag
    if not timm.is_model(name):
        raise RuntimeError(f"Unknown model ({name})")
    config = timm.models.resolve_pretrained_cfg(name, config, overlay).to_dict()
    return {**implied, **options, "model_name": name, "pretrained_cfg": config}
