"""Picks the command. Each is imported only when it runs, so `doctor` loads no Lightning."""

import argparse
import importlib
import sys

from lit_shift import __version__
from lit_shift.cli.failures import cause_of
from lit_shift.cli.trainer_help import first_screen

# command: (its module in this package, its summary)
COMMANDS = {
    "fit": ("trainer", "train a model"),
    "validate": ("trainer", "evaluate a checkpoint on the validation split"),
    "test": ("trainer", "evaluate a checkpoint on the test split"),
    "predict": ("predict", "name the classes of image files"),
    "evaluate": ("evaluate", "show where a model is wrong, on labelled photos"),
    "export": ("export", "write a checkpoint as ONNX, a folder for timm, or a C library"),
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
    if module == "trainer" and {"-h", "--help"} & set(args):
        print(first_screen(args[0]))
        parser.exit()
    try:
        importlib.import_module(f"lit_shift.cli.{module}").run(args)
    except Exception as error:
        if (cause := cause_of(error)) is None:
            raise
        sys.exit(f"lit-shift: error: {cause}")
