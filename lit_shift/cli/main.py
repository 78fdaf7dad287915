"""Reads the options, and only then imports what the command needs."""

import argparse
import gc
import importlib
import sys
from types import ModuleType

import lit_shift
from lit_shift.cli import trainer_help
from lit_shift.cli.failures import cause_of
from lit_shift.cli.options import COMMANDS


def _imported(name: str) -> ModuleType:
    """Imports make a million lasting objects. The collector is spared them, now and at the exit."""
    if name == "recipes" or hasattr(lit_shift, "swap_head"):
        return importlib.import_module(f"lit_shift.cli.{name}")
    gc.disable()
    importlib.reload(lit_shift)  # which left its imports for now
    module = importlib.import_module(f"lit_shift.cli.{name}")
    gc.freeze()
    gc.enable()
    return module


def _run(args: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "lit-shift", epilog="`lit-shift COMMAND --help` lists options."
    )
    parser.add_argument("--version", action="version", version=f"lit_shift {lit_shift.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (summary, _) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(args[:1]).command
    summary, add_options = COMMANDS[command]
    if add_options:
        own = argparse.ArgumentParser(f"lit-shift {command}", description=summary)
        add_options(own)
        options = own.parse_args(args[1:])
        _imported(command).run(options)
    else:
        trainer_help.answer_early(command, args[1:])
        _imported("trainer").run(args)


def main(args: list[str] | None = None) -> None:
    try:
        _run(sys.argv[1:] if args is None else args)
    except Exception as error:
        if (cause := cause_of(error)) is None:
            raise
        sys.exit(f"lit-shift: error: {cause}")
