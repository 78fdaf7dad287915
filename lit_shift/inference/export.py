"""Writes a model for use elsewhere. `data` is a checkpoint's record of its input and classes."""

import importlib.util
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from timm.models._hub import save_for_hf
from torch import Tensor, nn

from lit_shift._errors import InputError
from lit_shift.inference.sliced import with_sliced_shifts

FORMAT = 1
TOLERANCE = 1e-3  # of the largest logit


def onnx_bytes(model: nn.Module, example: Tensor, metadata: dict[str, str] | None = None) -> bytes:
    """Standard operators only. The batch is dynamic, unless the example is a single sample."""
    dynamic = ({0: torch.export.Dim("batch")},) if len(example) > 1 else None
    names: dict[str, Any] = {"input_names": ["input"], "output_names": ["logits"]}
    program = torch.onnx.export(model, (example,), dynamic_shapes=dynamic, verbose=False, **names)
    assert program is not None
    program.model.metadata_props.update(metadata or {})
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program.model_proto.SerializeToString()


def write_onnx(model: nn.Module, data: dict[str, Any], path: Path) -> float:
    """Returns the relative error in ONNX Runtime, on other inputs and another batch size."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError("exporting to ONNX needs: pip install onnx onnxruntime onnxscript")
    import onnxruntime

    if sum(tensor.nbytes for tensor in model.state_dict().values()) > 2e9:
        raise InputError("an ONNX file holds at most 2 GB of weights; export a folder for timm")
    shape = [len(data["mean"]), *([data["crop_size"]] * 2 if "crop_size" in data else [])]
    example, fresh = torch.randn(5, *shape, generator=torch.Generator(), device="cpu").split([2, 3])
    metadata = {"lit_shift": json.dumps({"format": FORMAT, **data})}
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


def write_timm(model: Any, arguments: dict[str, Any], data: dict[str, Any], folder: Path) -> None:
    """`arguments` are those with which timm created the model."""
    if size := data.get("crop_size"):
        crop = {"crop_pct": size / data["image_size"], "crop_mode": "center"}
        sizes = {"input_size": (len(data["mean"]), size, size), "test_input_size": None}
        levels = {"mean": data["mean"], "std": data["std"], "interpolation": "bilinear"}
        model.pretrained_cfg = {**model.pretrained_cfg, **crop, **sizes, **levels}
        model.pretrained_cfg["test_crop_pct"] = None
    config = {"label_names": data["classes"], "lit_shift": {"format": FORMAT, **data}}
    save_for_hf(model, str(folder), config, arguments, safe_serialization=True)
    # safetensors lets only the owner read its file.
    shutil.copymode(folder / "config.json", folder / "model.safetensors")
