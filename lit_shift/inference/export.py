"""Writes a model for use elsewhere, with its record of preprocessing."""

import importlib.util
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from timm.models import save_for_hf
from torch import Tensor, nn

from lit_shift._errors import InputError, check_format
from lit_shift.inference.completion import can_take_photos, unknown_preparation
from lit_shift.inference.model_card import model_card
from lit_shift.inference.sliced import shift_in_onnx, with_sliced_shifts
from lit_shift.models.linear import SoftmaxLayer
from lit_shift.models.timm_compat import create_model, input_config
from lit_shift.preprocessing.record import Preprocessing
from lit_shift.storage import cosine_model, provenance
from lit_shift.storage.checkpoint import Checkpoint, architecture_of, own_part
from lit_shift.wta import CosineHashHead

KEY, FORMAT = "lit_shift", 3
TOLERANCE = 1e-3  # of the largest logit
# timm before 1.0.31 takes any stored stem for RGB, and drops one that it cannot adapt.
OWN_STEM = {"first_conv": None}


def onnx_bytes(model: nn.Module, example: Tensor, metadata: dict[str, str] | None = None) -> bytes:
    """Standard operators only. The batch is dynamic, unless the example is a single sample."""
    dynamic = ({0: torch.export.Dim("batch")},) if len(example) > 1 else None
    options: dict[str, Any] = {"input_names": ["input"], "output_names": ["logits"]}
    options["custom_translation_table"] = {torch.ops.lit_shift.shift.default: shift_in_onnx}
    program = torch.onnx.export(model, (example,), dynamic_shapes=dynamic, verbose=False, **options)
    assert program is not None
    program.model.metadata_props.update(metadata or {})
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program.model_proto.SerializeToString()


def _stored(record: Preprocessing) -> dict[str, Any]:
    return {"format": FORMAT, **record.to_dict()}


def write_onnx(model: nn.Module, record: Preprocessing, path: Path) -> float:
    """Returns the relative error in ONNX Runtime, on other inputs and another batch size."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError("exporting to ONNX needs: pip install onnx onnxruntime onnxscript")
    import onnxruntime

    if sum(tensor.nbytes for tensor in model.state_dict().values()) > 2e9:
        raise InputError("an ONNX file holds at most 2 GB of weights; export a folder for timm")
    own = [model.num_features] if isinstance(model, SoftmaxLayer) else None
    shape = record.shape() or own or input_config(model)["input_size"]
    example, fresh = torch.randn(5, *shape, generator=torch.Generator(), device="cpu").split([2, 3])
    metadata = {KEY: json.dumps(_stored(record))}
    written = onnx_bytes(with_sliced_shifts(model), example, metadata)
    session = onnxruntime.InferenceSession(written, providers=["CPUExecutionProvider"])
    actual = torch.from_numpy(session.run(None, {"input": fresh.numpy()})[0])
    with torch.no_grad():
        expected = model(fresh)
    error = ((actual - expected).abs().max() / expected.abs().max().clamp(min=1)).item()
    if not error < TOLERANCE:
        raise InputError(f"in ONNX Runtime the logits are off by {error:.2g}; nothing was written")
    path.write_bytes(written)
    return error


def _data_config(record: Preprocessing) -> dict[str, Any]:
    """The record in timm's words. None stands for what it lacks."""
    shape, crops = record.shape(), record.image_size and record.crop_size
    return {
        "input_size": shape if shape and len(shape) == 3 else None,
        "mean": record.mean,
        "std": record.std,
        "interpolation": record.interpolation,
        "crop_pct": record.crop_pct() if crops else None,
        "crop_mode": "center" if record.crop_mode == "square" else record.crop_mode,
    }


def write_timm(model: Any, checkpoint: Checkpoint, record: Preprocessing, folder: Path) -> None:
    """timm's own evaluation transform for the folder is the record's."""
    if record.gaps() and can_take_photos(record):  # timm's transform would guess
        raise unknown_preparation(record)
    architecture = architecture_of(checkpoint)
    name, accuracy = architecture["implied"]["model_name"], own_part(checkpoint).get("accuracy")
    card = model_card(name, model.num_classes, record, accuracy)
    arguments = {**architecture["implied"], **architecture["options"]}
    for key in ("model_name", "pretrained_cfg", "pretrained_model_args"):
        arguments.pop(key, None)
    config: dict[str, Any] = {"label_names": record.classes, KEY: _stored(record)}
    if any(isinstance(module, CosineHashHead) for module in model.modules()):
        model, arguments = cosine_model.for_export(model, name, arguments)
        config["architecture"] = cosine_model.NAME
    save_for_hf(model, str(folder), config, arguments, safe_serialization=True)
    # What timm has just written of preprocessing is its default for that architecture.
    written = json.loads((path := folder / "config.json").read_text("utf-8"))
    data = {} if record.takes_features else _data_config(record)
    stale = {*_data_config(record), "test_input_size", "test_crop_pct", "test_pool_size"}
    stale = stale - {"input_size"} | {"label_names", "label_descriptions", "label_offset"}
    kept = {k: v for k, v in written["pretrained_cfg"].items() if k not in stale}
    written["pretrained_cfg"] = kept | {k: v for k, v in data.items() if v is not None}
    written["pretrained_cfg"]["custom_load"] = False
    if input_config(model)["input_size"][0] not in (1, 3):
        written["pretrained_cfg"] |= OWN_STEM
    path.write_text(json.dumps(written, indent=2), "utf-8")
    provenance.write(provenance.of(checkpoint), folder)
    (folder / "README.md").write_text(card, "utf-8", "backslashreplace")
    # safetensors lets only the owner read its file.
    shutil.copymode(path, folder / "model.safetensors")


def read_timm(folder: Path) -> tuple[Any, Preprocessing]:
    """The model of a folder that `write_timm` wrote, in eval mode, and its record."""
    try:
        stored = json.loads((folder / "config.json").read_text("utf-8-sig"))[KEY]
        version = int(stored["format"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{folder} has no config.json that `lit-shift export` wrote ({error!r})"
        ) from error
    check_format(folder, version, FORMAT)
    try:
        with torch.random.fork_rng([]):  # its first weights are thrown away
            model = create_model(
                f"local-dir:{folder.absolute()}", pretrained=True, pretrained_cfg_overlay=OWN_STEM
            )
    except (OSError, RuntimeError, ValueError, SafetensorError) as error:
        raise InputError(f"cannot load the model in {folder}: {error}") from error
    return model.eval(), Preprocessing.from_dict(stored, version)
