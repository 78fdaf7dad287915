"""`lit-shift prepare`: writes a data set as .beton files for FFCV."""

import argparse

from lit_shift._errors import InputError
from lit_shift.data import CIFAR100DataModule, FeatureDataModule, ImageFolderDataModule, prepared

KINDS = {
    "cifar100": CIFAR100DataModule,
    "images": ImageFolderDataModule,
    "features": FeatureDataModule,
}


def run(options: argparse.Namespace) -> None:
    given = vars(options)
    out = given.pop("out").resolve()
    data = KINDS[given.pop("kind")](**given)
    if data.is_prepared:
        raise InputError(f"{data.root} is prepared already")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder")
    data.prepare(out)
    splits = prepared.read_record(out / prepared.RECORD)["splits"]
    counts = ", ".join(f"{own['samples']} {name}" for name, own in splits.items())
    print(f"{len(data.classes)} classes; {counts}. Train with --data.root {out}")
