"""The options that tell a command what a checkpoint lacks, after training on a user's loader."""

import argparse
from typing import Any

from lit_shift.preprocessing.record import CHOICES, IMAGE_KEYS


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("after training on your own loader").add_argument
    add("--mean", type=float, nargs="+", help="of each channel, on a scale from 0 to 1")
    add("--std", type=float, nargs="+", help="likewise; 0 and 1 if it did not normalise")
    add("--image-size", type=int, help="to which it scaled the shorter side")
    add("--crop-size", type=int, help="of the central crop (default: as the model saw it)")
    add("--interpolation", choices=CHOICES["interpolation"], help="(default: bilinear)")
    add("--crop-mode", choices=["center", "squash"], help="squash scales both sides")
    add("--classes", nargs="+", help="the names, in the order of the labels")


def given(options: argparse.Namespace) -> dict[str, Any]:
    """As `Predictor`'s arguments."""
    return {key: getattr(options, key) for key in ("classes", *IMAGE_KEYS)}
