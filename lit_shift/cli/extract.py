"""`lit-shift extract`: turns class folders into features. Run it again to go on after a stop."""

import argparse
from pathlib import Path

from lit_shift._errors import InputError
from lit_shift.cli.allocator import keep_freed_memory
from lit_shift.cli.data_options import add_folder_options
from lit_shift.data import ImageFolderDataModule
from lit_shift.data.extraction import extract
from lit_shift.preprocessing.extractor import Extractor


def run(args: list[str]) -> None:
    parser = argparse.ArgumentParser("lit-shift extract", description=__doc__)
    parser.add_argument("root", metavar="SOURCE", type=Path)
    parser.add_argument("out", metavar="OUT", type=Path)
    parser.add_argument("--model", default="alexnet", help="alexnet (the default), or timm's name")
    parser.add_argument("--weights", help="a state dict, in place of the published weights")
    add_folder_options(parser, 0.5)
    options = vars(parser.parse_args(args[1:]))
    keep_freed_memory()
    extractor, out = Extractor(options.pop("model"), options.pop("weights")), options.pop("out")
    data = ImageFolderDataModule(**options)
    if data.is_prepared:
        raise InputError(f"{data.root} is prepared for FFCV; extract takes the original files")
    extract(data, extractor, out)
    print(f"{len(data.classes)} classes. Train with --config imagenet10k/hashed --data.root {out}")
