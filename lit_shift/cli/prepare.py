"""`lit-shift prepare`: writes a data set as .beton files for FFCV."""

import argparse
from pathlib import Path

from lit_shift._errors import InputError
from lit_shift.cli.data_options import add_folder_options
from lit_shift.data import CIFAR100DataModule, FeatureDataModule, ImageFolderDataModule, prepared
from lit_shift.preprocessing.resize import INTERPOLATIONS

KINDS = {
    "cifar100": (CIFAR100DataModule, "an official archive, or class folders"),
    "images": (ImageFolderDataModule, "class folders of photos, such as ImageNet"),
    "features": (FeatureDataModule, "train_features.npy, train_labels.npy and so on"),
}


def run(args: list[str]) -> None:
    parser = argparse.ArgumentParser("lit-shift prepare", description=__doc__)
    kinds = parser.add_subparsers(dest="kind", metavar="KIND", required=True)
    parsers = {name: kinds.add_parser(name, help=text) for name, (_, text) in KINDS.items()}
    for own in parsers.values():
        own.add_argument("root", metavar="SOURCE", type=Path)
        own.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    images = parsers["images"]
    add_folder_options(images, 0.1)
    images.add_argument("--image-size", type=int, default=256, help="(default: %(default)s)")
    images.add_argument(
        "--train-image-size", type=int, help="keep training photos larger, for crop_scale"
    )
    images.add_argument("--jpeg-quality", type=int, help="store the training images as JPEG")
    images.add_argument("--interpolation", choices=INTERPOLATIONS, help="(default: bilinear)")
    images.add_argument(
        "--raw",
        dest="jpeg_quality",
        action="store_const",
        const=None,
        help="store no JPEGs (the default)",
    )
    parsers["features"].add_argument(
        "--val-fraction", type=float, default=0.5, help="to hold out if there is only `train`"
    )
    options = vars(parser.parse_args(args[1:]))
    out = options.pop("out").resolve()
    data = KINDS[options.pop("kind")][0](**options)
    if data.is_prepared:
        raise InputError(f"{data.root} is prepared already")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder")
    data.prepare(out)
    splits = prepared.read_record(out / prepared.RECORD)["splits"]
    counts = ", ".join(f"{own['samples']} {name}" for name, own in splits.items())
    print(f"{len(data.classes)} classes; {counts}. Train with --data.root {out}")
