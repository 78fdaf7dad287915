"""`lit-shift extract`: turns class folders into features. Run it again to go on after a stop."""

import argparse

from lit_shift._errors import InputError
from lit_shift.cli.allocator import keep_freed_memory
from lit_shift.compiler.cpu import CpuRunner
from lit_shift.compiler.optimize import optimized_if_ours
from lit_shift.data import ImageFolderDataModule
from lit_shift.data.extraction import extract
from lit_shift.preprocessing.extractor import Extractor


def run(options: argparse.Namespace) -> None:
    keep_freed_memory()
    given = vars(options)
    extractor, out = Extractor(given.pop("model"), given.pop("weights")), given.pop("out")
    extractor.network = optimized_if_ours(extractor.network)
    extractor.may_split = isinstance(extractor.network, CpuRunner)
    data = ImageFolderDataModule(**given)
    if data.is_prepared:
        raise InputError(f"{data.root} is prepared for FFCV; extract takes the original files")
    extract(data, extractor, out)
    print(f"{len(data.classes)} classes. Train with --config imagenet10k/hashed --data.root {out}")
