"""`lit-shift export`: writes a checkpoint as ONNX, as a folder for timm, or as a C library."""

import argparse
import shlex
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from lit_shift._errors import InputError
from lit_shift.cli.options import CALIBRATION_PHOTOS, given_preprocessing
from lit_shift.data import folders
from lit_shift.inference.completion import completed, unknown_preparation
from lit_shift.inference.export import write_onnx, write_timm
from lit_shift.inference.export_cpp import planned, write_cpp
from lit_shift.preprocessing.record import Preprocessing
from lit_shift.storage import checkpoint as checkpoints
from lit_shift.storage.integrity import check_finite

BATCH = 16


def _caveats(record: Preprocessing, kind: str) -> Iterator[str]:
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


def _calibration_batches(folder: Path, record: Preprocessing) -> list[Tensor]:
    """Photos at even steps in the folder, so from all its classes, as validation sees them."""
    if record.gaps():
        raise unknown_preparation(record)
    if not folder.is_dir():
        raise InputError(f"--calibration must be a folder of photos, and {folder} is none")
    if not (photos := list(folders.image_files(folder))):
        raise InputError(f"there are no images in {folder}")
    count, batches = min(len(photos), CALIBRATION_PHOTOS), []
    for numbers in torch.arange(count).split(BATCH):
        chosen = [photos[n * len(photos) // count] for n in numbers.tolist()]
        batches.append(record.inputs(chosen))
    return batches


def _write_cpp(model: nn.Module, record: Preprocessing, photos: Path | None, draft: Path) -> str:
    """In int8 if there are photos. Returns what it has to say of that."""
    exact = planned(model)
    if photos is None:
        write_cpp(exact, record, draft)
        return ""
    batches = _calibration_batches(photos, record)
    rounded = planned(model, batches)
    write_cpp(rounded, record, draft)
    named = slice(len(record.classes) if record.classes else None)
    same = torch.cat(
        [rounded(x)[:, named].argmax(1) == exact(x)[:, named].argmax(1) for x in batches]
    )
    return f"It gives float32's class for {int(same.sum())} of the {len(same)} calibration photos. "


def _check(options: argparse.Namespace) -> None:
    if options.dtype == "int8" and options.format != "cpp":
        raise InputError("--dtype int8 needs --format cpp")
    if options.dtype == "int8" and not options.calibration:
        raise InputError("--dtype int8 needs --calibration PHOTOS, a folder of training photos")
    if options.dtype != "int8" and options.calibration:
        raise InputError("--calibration is only for --dtype int8")


def run(options: argparse.Namespace) -> None:
    _check(options)
    out = options.out.absolute()
    kind = options.format or ("onnx" if out.suffix.lower() == ".onnx" else "timm")
    if out.exists() and (kind == "onnx" or not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists already")
    checkpoint = checkpoints.read(options.checkpoint)
    model = checkpoints.model_of(checkpoint)
    check_finite(model, options.checkpoint)
    given = given_preprocessing(options)
    record = completed(checkpoints.preprocessing_of(checkpoint), model, **given)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=out.parent) as hidden:
            draft = Path(hidden, "out")
            if kind == "onnx":
                error = write_onnx(model, record, draft)
                note = f"In ONNX Runtime its logits differ by {error:.1e} of the largest."
            elif kind == "cpp":
                note = _write_cpp(model, record, options.calibration, draft)
                there = shlex.quote(str(out))
                note += f"Build it with: cd {there} && cmake -B build && cmake --build build"
            else:
                write_timm(model, checkpoint, record, draft)
                note = f"Load it with timm.create_model({f'local-dir:{out}'!r}, pretrained=True)"
            draft.replace(out)
    except (OSError, SafetensorError) as failure:
        raise InputError(f"cannot write {out}: {failure}") from failure
    print(f"Wrote {out}. {note}")
    for caveat in _caveats(record, kind):
        print(f"lit-shift: warning: {caveat}", file=sys.stderr)
