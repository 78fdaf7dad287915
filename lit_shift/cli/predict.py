"""`lit-shift predict`: names the classes of image files, from a checkpoint alone."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import torch

from lit_shift._errors import InputError
from lit_shift.data import folders
from lit_shift.data.extractor import Extractor
from lit_shift.data.images import read_square
from lit_shift.data.transforms import Crop, Standardise
from lit_shift.training import checkpoints
from lit_shift.training.divergence import weights_are_finite


def _input_maker(data: dict[str, Any]) -> tuple[int, Any]:
    """The size at which to read an image, and the way from there to the model's input."""
    if "extractor" in data:
        if not data["extractor"]:
            raise InputError("the checkpoint was trained on features that `extract` did not make")
        extractor = Extractor(**data["extractor"])
        standardise = Standardise(data["mean"], data["std"])
        return extractor.image_size, lambda images: standardise(extractor(images).half())
    return data["image_size"], Crop(data["crop_size"], 0, False, data["mean"], data["std"])


def _plain(text: str) -> str:
    return text if text.isprintable() else ascii(text)


@torch.inference_mode()
def run(args: list[str]) -> None:
    parser = argparse.ArgumentParser("lit-shift predict", description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("images", nargs="+", type=Path, help="files, or folders of them")
    parser.add_argument("--top", type=int, default=5, help="classes to print (default: 5)")
    parser.add_argument("--json", action="store_true", help="one JSON object a line")
    options = parser.parse_args(args[1:])
    if options.top < 1:
        raise InputError(f"--top must be at least 1, got {options.top}")
    checkpoint = checkpoints.read(options.checkpoint)
    model = checkpoints.model_of(checkpoint)
    if not weights_are_finite(model.state_dict()):
        raise InputError(f"{options.checkpoint} has NaN or infinite weights: its run diverged")
    data = checkpoints.input_of(checkpoint, model)
    classes, (size, to_input) = data["classes"], _input_maker(data)
    paths = [f for p in options.images for f in (folders.image_files(p) if p.is_dir() else [p])]
    if not paths:
        raise InputError(f"there are no images in {', '.join(map(str, options.images))}")
    failures = 0
    for path in paths:
        try:
            logits = model(to_input(read_square(path, size)[None]))
            probabilities = logits[0, : len(classes)].softmax(0)
            if probabilities.isnan().any():
                raise InputError(f"the model gives NaN or infinite logits for {_plain(str(path))}")
        except InputError as error:
            print(f"lit-shift: error: {error}", file=sys.stderr)
            failures += 1
            continue
        values, labels = (t.tolist() for t in probabilities.topk(min(options.top, len(classes))))
        top = {classes[label]: value for label, value in zip(labels, values, strict=True)}
        listed = ", ".join(f"{_plain(name)} {value:.1%}" for name, value in top.items())
        print(
            json.dumps({"file": str(path), "top": top})
            if options.json
            else f"{_plain(str(path))}: {listed}"
        )
    if failures:
        sys.exit(f"lit-shift: {failures} of {len(paths)} images could not be read or classified")
