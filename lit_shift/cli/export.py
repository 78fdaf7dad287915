"""`lit-shift export`: writes a checkpoint as ONNX, or as a folder that timm loads."""

import argparse
import tempfile
from pathlib import Path

from safetensors import SafetensorError

from lit_shift._errors import InputError
from lit_shift.inference.export import write_onnx, write_timm
from lit_shift.training import checkpoints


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
    data = checkpoints.input_of(checkpoint, model)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=out.parent) as hidden:
            draft = Path(hidden, "out")
            if kind == "onnx":
                error = write_onnx(model, data, draft)
                note = f"In ONNX Runtime its logits differ by {error:.1e} of the largest."
            else:
                arguments = checkpoints.settings_of(checkpoint)["model_kwargs"] or {}
                write_timm(model, arguments, data, draft)
                note = f"Load it with timm.create_model({f'local-dir:{out}'!r}, pretrained=True)"
            draft.replace(out)
    except (OSError, SafetensorError) as failure:
        raise InputError(f"cannot write {out}: {failure}") from failure
    print(f"Wrote {out}. {note}")
