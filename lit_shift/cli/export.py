"""`lit-shift export`: writes a checkpoint as ONNX, or as a folder that timm loads."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from lit_shift._errors import InputError
from lit_shift.inference.export import write_onnx, write_timm
from lit_shift.preprocessing.record import Preprocessing
from lit_shift.storage import checkpoint as checkpoints
from lit_shift.storage.integrity import weights_are_finite


def _caveats(record: Preprocessing, head: dict[str, Any], kind: str) -> Iterator[str]:
    """The ways in which the export may answer otherwise than validation did."""
    if gaps := record.gaps():
        yield (
            f"The checkpoint does not record its loader's {', '.join(gaps)}, so the export has "
            "none: prepare its input as that loader did."
        )
    elif kind == "timm" and record.crop_mode == "square":
        yield (
            "The model was trained with format 1's resizing, from which timm's transform differs "
            "by up to a pixel. Predictor keeps to it."
        )
    if not head.get("exact_eval", True):
        yield "Validation ranked classes by the hash, and the export ranks them exactly."


def run(args: list[str]) -> None:
    parser = argparse.ArgumentParser("lit-shift export", description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("out", type=Path, help="a new file that ends in .onnx, or a new folder")
    parser.add_argument("--format", choices=["onnx", "timm"], help="(default: by the name of OUT)")
    options = parser.parse_args(args[1:])
    out = options.out.absolute()
    kind = options.format or ("onnx" if out.suffix.lower() == ".onnx" else "timm")
    if out.exists() and (kind == "onnx" or not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists already")
    checkpoint = checkpoints.read(options.checkpoint)
    model = checkpoints.model_of(checkpoint)
    if not weights_are_finite(model.state_dict()):
        raise InputError(f"{options.checkpoint} has NaN or infinite weights: its run diverged")
    record = checkpoints.preprocessing_of(checkpoint)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=out.parent) as hidden:
            draft = Path(hidden, "out")
            if kind == "onnx":
                error = write_onnx(model, record, draft)
                note = f"In ONNX Runtime its logits differ by {error:.1e} of the largest."
            else:
                write_timm(model, checkpoints.architecture_of(checkpoint), record, draft)
                note = f"Load it with timm.create_model({f'local-dir:{out}'!r}, pretrained=True)"
            draft.replace(out)
    except (OSError, SafetensorError) as failure:
        raise InputError(f"cannot write {out}: {failure}") from failure
    print(f"Wrote {out}. {note}")
    for caveat in _caveats(record, checkpoints.head_of(checkpoint), kind):
        print(f"lit-shift: warning: {caveat}", file=sys.stderr)
