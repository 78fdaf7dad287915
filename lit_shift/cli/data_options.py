"""The options with which `prepare` and `extract` read class folders."""

import argparse
from pathlib import Path


def add_folder_options(parser: argparse.ArgumentParser, val_fraction: float) -> None:
    parser.add_argument(
        "--splits",
        nargs="*",
        metavar="FOLDER",
        help="the training, validation and test folders; none if SOURCE holds the classes",
    )
    parser.add_argument("--val-labels", type=Path, help="the labels of a flat validation folder")
    parser.add_argument(
        "--val-fraction",
        type=float,
        default=val_fraction,
        help="the share to hold out where there is no validation folder (default: %(default)s)",
    )
    parser.add_argument(
        "--skip-corrupt", action="store_true", help="name unreadable images and leave them out"
    )
