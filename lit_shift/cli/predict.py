"""`lit-shift predict`: names the classes of image files, or of features in .npy files."""

import argparse
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lit_shift._errors import InputError
from lit_shift.cli import preprocessing_options
from lit_shift.data import folders
from lit_shift.inference.predictor import Prediction, Predictor
from lit_shift.preprocessing.inputs import is_feature_file

BATCH = 32
Outcome = list[Prediction] | InputError


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def outcomes(predictor: Predictor, samples: list[Any], top: int) -> list[Outcome]:
    """A batch that fails is tried one by one, so that a bad file costs only its own answer."""
    try:
        return [*predictor(samples, top)]
    except InputError as error:
        if len(samples) == 1:
            return [error]
    return [outcome for sample in samples for outcome in outcomes(predictor, [sample], top)]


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


def run(args: list[str]) -> None:
    parser = argparse.ArgumentParser("lit-shift predict", description=__doc__)
    parser.add_argument("checkpoint", help="or a folder that `lit-shift export` wrote")
    parser.add_argument("images", nargs="+", type=Path, help="files, or folders of images")
    parser.add_argument("--top", type=int, default=5, help="classes to print (default: 5)")
    parser.add_argument("--json", action="store_true", help="one JSON object a line")
    preprocessing_options.add_to(parser)
    options = parser.parse_args(args[1:])
    if options.top < 1:
        raise InputError(f"--top must be at least 1, got {options.top}")
    paths = [f for p in options.images for f in (folders.image_files(p) if p.is_dir() else [p])]
    if not paths:
        raise InputError(f"there are no images in {', '.join(map(str, options.images))}")
    predictor = Predictor(
        options.checkpoint, batch_size=BATCH, **preprocessing_options.given(options)
    )
    if not all(map(is_feature_file, paths)):
        predictor.check_takes_images()
    waiting, count, failures = _samples(predictor, paths), 0, 0
    while batch := list(itertools.islice(waiting, BATCH)):
        places, samples = zip(*batch, strict=True)
        found = outcomes(predictor, list(samples), options.top)
        for place, outcome in zip(places, found, strict=True):
            if isinstance(outcome, InputError):
                print(f"lit-shift: error: {printable(str(outcome))}", file=sys.stderr)
                failures += 1
            else:
                print(_line(place, outcome, options.json))
        count += len(batch)
    if failures:
        sys.exit(f"lit-shift: {failures} of {count} images could not be read or classified")
