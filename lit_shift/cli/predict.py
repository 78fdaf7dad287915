"""`lit-shift predict`: names the classes of image files, or of features in .npy files."""

import argparse
import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lit_shift._errors import InputError
from lit_shift.cli.allocator import keep_freed_images
from lit_shift.cli.options import given_preprocessing
from lit_shift.data import folders
from lit_shift.inference.predictor import Prediction, Predictor
from lit_shift.preprocessing.inputs import is_feature_file


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def _files(path: Path) -> Iterable[Path]:
    if not path.is_dir():
        return [path]
    return folders.image_files(path)


def _samples(predictor: Predictor, paths: list[Path]) -> Iterator[tuple[dict[str, Any], Any]]:
    """Each with the place that it came from."""
    for path in paths:
        for row, sample in enumerate(predictor.samples(path)):
            yield {"file": str(path)} | ({"row": row} if is_feature_file(path) else {}), sample


def _line(place: dict[str, Any], top: list[Prediction], as_json: bool) -> str:
    if as_json:
        return json.dumps({**place, "top": dict(top)})
    listed = ", ".join(f"{printable(name)} {probability:.1%}" for name, probability in top)
    return (
        printable(place["file"]) + (f"[{place['row']}]" if "row" in place else "") + f": {listed}"
    )


def run(options: argparse.Namespace) -> None:
    if options.top < 1:
        raise InputError(f"--top must be at least 1, got {options.top}")
    paths = [file for path in options.images for file in _files(path)]
    if not paths:
        raise InputError(f"there are no images in {', '.join(map(str, options.images))}")
    keep_freed_images()
    predictor = Predictor(options.checkpoint, **given_preprocessing(options))
    if not all(map(is_feature_file, paths)):
        predictor.check_takes_images()
    places, samples = itertools.tee(_samples(predictor, paths))
    count = failures = 0
    for outcome in predictor.outcomes((sample for _, sample in samples), options.top):
        place, count = next(places)[0], count + 1
        if isinstance(outcome, InputError):
            print(f"lit-shift: error: {printable(str(outcome))}", file=sys.stderr)
            failures += 1
        else:
            print(_line(place, outcome, options.json))
    if failures:
        sys.exit(f"lit-shift: {failures} of {count} images could not be read or classified")
