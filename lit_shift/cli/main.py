"""Picks the command. Each is imported only when it runs, so `doctor` loads no Lightning."""

import argparse
import importlib
import sys

from lit_shift import __version__
from lit_shift._errors import InputError
from lit_shift.native import KernelError

# command: (its module in this package, its summary)
COMMANDS = {
    "fit": ("trainer", "train a model"),
    "validate": ("trainer", "evaluate a checkpoint on the validation split"),
    "test": ("trainer", "evaluate a checkpoint on the test split"),
    "predict": ("predict", "name the classes of image files"),
    "export": ("export", "write a checkpoint as ONNX, or as a folder for timm"),
    "recipes": ("recipes", "list the shipped recipes"),
    "prepare": ("prepare", "write a data set as .beton files for FFCV"),
    "extract": ("extract", "turn class folders into features"),
    "doctor": ("doctor", "build the kernels, check them, and report the back end"),
}


def main(args: list[str] | None = None) -> None:
    args = sys.argv[1:] if args is None else args
    parser = argparse.ArgumentParser(
        "lit-shift", epilog="`lit-shift COMMAND --help` lists options."
    )
    parser.add_argument("--version", action="version", version=f"lit_shift {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    module, _ = COMMANDS[parser.parse_args(args[:1]).command]
    try:
        importlib.import_module(f"lit_shift.cli.{module}").run(args)
    except Exception as error:
        # The parser wraps what a constructor raises.
        cause: BaseException | None = error
        while cause and not isinstance(cause, InputError | KernelError):
            cause = cause.__cause__
        if cause is None:
            raise
        sys.exit(f"lit-shift: error: {cause}")
