"""What builds a timm model again, without the weights, hub or folder that it started from."""

import difflib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypedDict

import timm
from timm.models import filter_pretrained_cfg

from lit_shift._errors import InputError
from lit_shift.models.timm_compat import create_model, resolve_arguments
from lit_shift.storage import cosine_model  # noqa: F401  (registers with timm)
from lit_shift.storage.integrity import check_local_file

SOURCES = ("pretrained", "checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay", "cache_dir")
# timm's entry points that build another network when they are to load weights: (without, with).
FOLLOWS_PRETRAINED = {"fbnetc_100": ({"bn_eps": 1e-5}, {"bn_eps": 1e-3})}

_restoring: ContextVar["Architecture | None"] = ContextVar("restoring", default=None)


class Architecture(TypedDict):
    """`timm.create_model(**{**implied, **options})` builds it."""

    name: str  # as the user gave it, such as `local-dir:my_model`
    options: dict[str, Any]  # the user's, less those that fetch weights
    implied: dict[str, Any]  # `model_name`, `pretrained_cfg`, and what the source added


def _without_sources(options: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in options.items() if k not in SOURCES and v is not None}


@contextmanager
def _creating(name: str) -> Iterator[None]:
    try:
        yield
    except (AssertionError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"timm cannot create {name}: {error}") from error


def resolve(name: str, options: dict[str, Any]) -> Architecture:
    """Reads the source's configuration, and no weights."""
    with _creating(name):
        resolved = resolve_arguments(name, **options)
    config = filter_pretrained_cfg(resolved["pretrained_cfg"], remove_source=True)
    config.pop("state_dict", None)
    own = _without_sources(options)
    implied = {k: v for k, v in _without_sources(resolved).items() if k not in own}
    if either := FOLLOWS_PRETRAINED.get(implied["model_name"]):
        implied = either[bool(options.get("pretrained"))] | implied
    return Architecture(name=name, options=own, implied={**implied, "pretrained_cfg": config})


def build(architecture: Architecture) -> Any:
    """The model, with fresh weights."""
    arguments = _without_sources({**architecture["implied"], **architecture["options"]})
    arguments.pop("pretrained_model_args", None)  # only for loading, and unknown to an older timm
    config = architecture["implied"]["pretrained_cfg"]
    if not timm.is_model(name := arguments.pop("model_name")) or ":" in name:
        raise InputError(f"timm has no model {name!r}; import the module that registers it")
    with _creating(name):
        return create_model(name, **arguments, pretrained_cfg=config)


@contextmanager
def restoring(architecture: Architecture | None) -> Iterator[None]:
    """Within this, `create` fetches nothing for a model of that name: a checkpoint will follow.

    It reaches the `Classifier` that Lightning constructs, whatever arguments a subclass takes.
    """
    token = _restoring.set(architecture)
    try:
        yield
    finally:
        _restoring.reset(token)


def restored() -> Architecture | None:
    """That of the checkpoint which is about to be loaded, if one is."""
    return _restoring.get()


def varied(base: Architecture, options: dict[str, Any]) -> Architecture:
    """The same network with these further options, such as another number of classes."""
    return {**base, "options": {**base["options"], **_without_sources(options)}}


def create(name: str, options: dict[str, Any]) -> tuple[Any, Architecture, bool]:
    """`timm.create_model(name, **options)`, its architecture, and whether it loaded weights."""
    if not isinstance(name, str):
        raise InputError(f"name must be that of a timm model, got {name!r}")
    if (stored := restored()) and stored["name"] == name:
        own = Architecture(name=name, options=_without_sources(options), implied=stored["implied"])
        return build(own), own, False
    if ":" not in name and not timm.is_model(name):  # a colon starts a hub or folder source
        close = ", ".join(difflib.get_close_matches(name, timm.list_models()))
        raise InputError(f"timm has no model {name!r}" + (f"; it has {close}" if close else ""))
    check_local_file(options.get("checkpoint_path"))
    with _creating(name):
        model = create_model(name, **options)
    return model, resolve(name, options), any(map(options.get, SOURCES[:2]))
