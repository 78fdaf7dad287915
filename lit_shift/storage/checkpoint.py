"""What lit_shift adds to a Lightning checkpoint. docs/maintainers/formats.md describes it."""

import pickle
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import IO, Any

import fsspec
import torch
from torch import Tensor

from lit_shift._errors import InputError, check_format
from lit_shift._torch_private import COMPILED_PREFIX
from lit_shift.preprocessing.record import Preprocessing
from lit_shift.storage import architecture
from lit_shift.storage.integrity import check_crc
from lit_shift.wta import CosineHashHead, swap_head
from lit_shift.wta.head import heads_in

KEY, FORMAT = "lit_shift", 3
Checkpoint = dict[str, Any]


class UnreadableError(InputError):
    """`torch.load` refuses it with `weights_only=True`."""


def own_part(checkpoint: object) -> dict[str, Any]:
    if not isinstance(checkpoint, dict) or KEY not in checkpoint:
        raise InputError("the checkpoint was not written by lit_shift's Classifier")
    check_format("the checkpoint", checkpoint[KEY]["format"], FORMAT)
    return checkpoint[KEY]


def _open(path: str) -> IO[bytes]:
    files, place = fsspec.url_to_fs(path)
    return files.open(place)


def _load(file: IO[bytes], name: object, device: str) -> Checkpoint:
    try:
        checkpoint = torch.load(file, map_location=device, weights_only=True)
    except (OSError, RuntimeError, EOFError, LookupError, pickle.UnpicklingError) as error:
        cause = "it is damaged, or holds more than tensors and plain values"
        raise UnreadableError(f"cannot read the checkpoint {name}: {cause}") from error
    own_part(checkpoint)
    return checkpoint


def read(path: str, device: str = "cpu") -> Checkpoint:
    """`path` may be a URL that fsspec knows. On the device `meta`, the weights are not read."""
    try:
        with _open(path) as file:
            if device != "meta":
                check_crc(file, path)
            return _load(file, path, device)
    except OSError as error:
        raise InputError(f"cannot read the checkpoint {path}: {error.strerror or error}") from error


def preprocessing_of(checkpoint: Checkpoint) -> Preprocessing:
    own = own_part(checkpoint)
    return Preprocessing.from_dict(own["data"], own["format"])


def architecture_of(checkpoint: Checkpoint) -> architecture.Architecture:
    """Format 1 has only the name, so one from a hub or a folder still needs that configuration."""
    if stored := own_part(checkpoint).get("architecture"):
        return stored
    settings = checkpoint["hyper_parameters"]
    options = {"num_classes": settings["num_classes"], **(settings["model_kwargs"] or {})}
    return architecture.resolve(settings["name"], options)


def peek_architecture(source: Any) -> architecture.Architecture | None:
    """Of a path or an open file. A damaged one is an error; other faults are left to its loader."""
    with suppress(OSError, UnreadableError), ExitStack() as stack:
        file = source if hasattr(source, "read") else stack.enter_context(_open(str(source)))
        stack.callback(file.seek, 0)
        check_crc(file, source)
        return architecture_of(_load(file, source, "meta"))
    return None


def whole_head(settings: dict[str, Any]) -> dict[str, Any]:
    """`swap_head`'s arguments, from `Classifier`'s `head`."""
    return {key: value for key, value in settings.items() if key != "shard"}


def head_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """The hashed head's settings, if there is one."""
    return whole_head(checkpoint.get("hyper_parameters", {}).get("head") or {})


def uncompiled(key: str) -> str:
    return key.replace(COMPILED_PREFIX, "")


def split_state(state: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """A Classifier's state: the timm model's under its own keys, and what a subclass has added."""
    plain = {uncompiled(key): value for key, value in state.items()}
    model = {k.removeprefix("model."): v for k, v in plain.items() if k.startswith("model.")}
    return model, {k: v for k, v in plain.items() if not k.startswith("model.")}


def joined_state(checkpoint: Checkpoint, expected: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Undoes `split_state`, for a Classifier with the `expected` keys, be it compiled or not."""
    own, keys = own_part(checkpoint), {uncompiled(key): key for key in expected}
    is_compiled = any(key.startswith(f"model.{COMPILED_PREFIX}") for key in expected)
    prefix = f"model.{COMPILED_PREFIX}" if is_compiled else "model."
    state = {keys.get(key, key): value for key, value in own.get("module_state", {}).items()}
    for stored, value in checkpoint["state_dict"].items():
        key = uncompiled(stored)
        if own["format"] == 1 and key in keys and f"model.{key}" not in keys:
            state[keys[key]] = value  # format 1 mixed a subclass's state with the model's
        else:
            state[keys.get(f"model.{key}", prefix + key)] = value
    return state


def model_of(checkpoint: Checkpoint) -> Any:
    """`network_of`, to answer in the Classifier's place. One of format 2 answers as it did."""
    if (own := own_part(checkpoint)).get("overrides_forward"):
        fault = (
            "a subclass of Classifier with its own forward wrote this checkpoint, and the timm "
            "model alone may answer otherwise; that class's load_from_checkpoint keeps all of it"
        )
        if own["format"] > 2:
            raise InputError(fault)
        warnings.warn(fault, stacklevel=1)
    return network_of(checkpoint)


def network_of(checkpoint: Checkpoint) -> Any:
    """The timm model, in eval mode, with a dense classifier unless it was a cosine head."""
    stored = architecture_of(checkpoint)
    with torch.random.fork_rng([]):  # its first weights are thrown away
        model = architecture.build(stored)
    head = head_of(checkpoint)
    if head.get("cosine") or any(isinstance(h, CosineHashHead) for h in heads_in(model).values()):
        swap_head(model, **{**head, "exact_eval": True})
    state = {uncompiled(key): value for key, value in checkpoint["state_dict"].items()}
    try:
        missing, unknown = model.load_state_dict(state, strict=False)
        if odd := missing + (unknown if own_part(checkpoint)["format"] > 1 else []):
            raise RuntimeError(f"they differ in {', '.join(odd[:3])}")
    except RuntimeError as error:
        raise InputError(
            f"the checkpoint's weights are not those of {stored['name']}: {error}. If a subclass "
            "of Classifier changed the model, use that class's load_from_checkpoint"
        ) from error
    return model.eval()
