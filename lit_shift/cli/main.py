"""Reads the options, and only then imports what the command needs."""

import argparse
import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType

from lit_shift._version import __version__
from lit_shift.cli import trainer_help
from lit_shift.cli.failures import cause_of
from lit_shift.cli.options import COMMANDS

Loading = Callable[[], AbstractContextManager]


def _imported(name: str, loading: Loading) -> ModuleType:
    with nullcontext() if name == "recipes" else loading():
        return importlib.import_module(f"lit_shift.cli.{name}")


def _run(args: list[str], loading: Loading) -> None:
    parser = argparse.ArgumentParser(
        "lit-shift", epilog="`lit-shift COMMAND --help` lists options."
    )
    parser.add_argument("--version", action="version", version=f"lit_shift {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (summary, _) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(args[:1]).command
    summary, add_options = COMMANDS[command]
    if add_options:
        own = argparse.ArgumentParser(f"lit-shift {command}", description=summary)
        add_options(own)
        options = own.parse_args(args[1:])
        _imported(command, loading).run(options)
    else:
        trainer_help.answer_early(command, args[1:])
        _imported("trainer", loading).run(args)


def main(args: list[str] | None = None, loading: Loading = nullcontext) -> None:
    """`loading` is the launcher's, and surrounds the import of a command that needs torch."""
    try:
        _run(sys.argv[1:] if args is None else args, loading)
    except Exception as error:
        if (cause := cause_of(error)) is None:
            raise
        sys.exit(f"lit-shift: error: {cause}")
