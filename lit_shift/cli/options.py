"""The options of each command. Nothing heavy is imported here, so help and errors come at once."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lit_shift.preprocessing.choices import IMAGE_KEYS, INTERPOLATION_NAMES

Parser = argparse.ArgumentParser
TABLE, PAGE = "predictions.csv", "report.html"
CALIBRATION_PHOTOS = 512


def _add_preprocessing(parser: Parser) -> None:
    add = parser.add_argument_group("after training on your own loader").add_argument
    add("--mean", type=float, nargs="+", help="of each channel, on a scale from 0 to 1")
    add("--std", type=float, nargs="+", help="likewise; 0 and 1 if it did not normalise")
    add("--image-size", type=int, help="to which it scaled the shorter side")
    add("--crop-size", type=int, help="of the central crop (default: as the model saw it)")
    add("--interpolation", choices=INTERPOLATION_NAMES, help="(default: bilinear)")
    add("--crop-mode", choices=["center", "squash"], help="squash scales both sides")
    add("--classes", nargs="+", help="the names, in the order of the labels")


def given_preprocessing(options: argparse.Namespace) -> dict[str, Any]:
    """As `Predictor`'s arguments."""
    return {key: getattr(options, key) for key in ("classes", *IMAGE_KEYS)}


def _add_folders(parser: Parser, val_fraction: float) -> None:
    add = parser.add_argument
    add(
        "--splits",
        nargs="*",
        metavar="FOLDER",
        help="the training, validation and test folders; none if SOURCE holds the classes",
    )
    add("--val-labels", type=Path, help="the labels of a flat validation folder")
    add(
        "--val-fraction",
        type=float,
        default=val_fraction,
        help="the share to hold out where there is no validation folder (default: %(default)s)",
    )
    add("--skip-corrupt", action="store_true", help="name unreadable images and leave them out")


def _predict(parser: Parser) -> None:
    parser.epilog = "A file that cannot be read is named and skipped, and the exit status is 1."
    add = parser.add_argument
    add("checkpoint", help="or a folder that `lit-shift export` wrote")
    add("images", nargs="+", type=Path, help="files, folders of images, or features in .npy files")
    add("--top", type=int, default=5, help="classes to print (default: 5)")
    add("--json", action="store_true", help="one JSON object a line")
    _add_preprocessing(parser)


def _evaluate(parser: Parser) -> None:
    parser.epilog = (
        "Of splits, it scores the test split, or else the validation split. "
        f"{TABLE} has each photo's file, label, predicted, probability, correct, in_top5 and any "
        "error; a name that a spreadsheet would take for a formula gets a leading apostrophe. "
        "A photo that cannot be read is left out of the scores, and the exit status is 1."
    )
    add = parser.add_argument
    add("checkpoint", help="or a folder that `lit-shift export` wrote")
    add("photos", type=Path, help="class folders, or splits that hold them")
    add("--out", type=Path, required=True, help=f"a folder for {TABLE} and {PAGE}")
    add(
        "--count-duplicates",
        action="store_true",
        help="also score the photos that the model was trained on",
    )
    _add_preprocessing(parser)


def _export(parser: Parser) -> None:
    add = parser.add_argument
    add("checkpoint")
    add("out", type=Path, help="a new file that ends in .onnx, or a new folder")
    add(
        "--format",
        choices=["onnx", "timm", "cpp"],
        help="cpp is a folder that CMake builds (default: onnx or timm, by the name of OUT)",
    )
    add(
        "--dtype",
        choices=["float32", "int8"],
        default="float32",
        help="int8 needs --format cpp and --calibration (default: float32)",
    )
    add(
        "--calibration",
        type=Path,
        metavar="PHOTOS",
        help=f"a folder of training photos, of which up to {CALIBRATION_PHOTOS} set int8's ranges",
    )
    _add_preprocessing(parser)


def _prepare(parser: Parser) -> None:
    parser.epilog = (
        "OUT appears only when it is complete. Its image size and interpolation then hold for any "
        "model. A sample may take at most 4 MiB. Without --jpeg-quality, a photo takes 197 kB at "
        "256 pixels, and ImageNet 262 GB."
    )
    add_kind = parser.add_subparsers(dest="kind", metavar="KIND", required=True).add_parser
    cifar100 = add_kind("cifar100", help="an official archive, or class folders")
    images = add_kind("images", help="class folders of photos, such as ImageNet")
    features = add_kind("features", help="train_features.npy, train_labels.npy and so on")
    for own in (cifar100, images, features):
        own.add_argument("root", metavar="SOURCE", type=Path)
        own.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    _add_folders(images, 0.1)
    add = images.add_argument
    add("--image-size", type=int, default=256, help="(default: %(default)s)")
    add("--train-image-size", type=int, help="keep training photos larger, for crop_scale")
    add("--jpeg-quality", type=int, help="store the training images as JPEG")
    add("--interpolation", choices=INTERPOLATION_NAMES, help="(default: bilinear)")
    features.add_argument(
        "--val-fraction", type=float, default=0.5, help="to hold out if there is only `train`"
    )


def _extract(parser: Parser) -> None:
    add, parser.epilog = parser.add_argument, "Run it again to go on after a stop."
    add("root", metavar="SOURCE", type=Path)
    add("out", metavar="OUT", type=Path)
    add("--model", default="alexnet", help="alexnet (the default), or timm's name")
    add("--weights", help="a state dict, in place of the published weights")
    _add_folders(parser, 0.5)


def _doctor(parser: Parser) -> None:
    parser.add_argument("--cuda", action="store_true", help="build for CUDA even without a GPU")
    parser.add_argument("--benchmark", action="store_true", help="then race plain PyTorch")


# command: (its summary, what adds its options). LightningCLI has the options of the first three.
COMMANDS: dict[str, tuple[str, Callable[[Parser], None] | None]] = {
    "fit": ("train a model", None),
    "validate": ("evaluate a checkpoint on the validation split", None),
    "test": ("evaluate a checkpoint on the test split", None),
    "predict": ("name the classes of image files", _predict),
    "evaluate": ("show where a model is wrong, on labelled photos", _evaluate),
    "export": ("write a checkpoint as ONNX, a folder for timm, or a C library", _export),
    "recipes": ("list the shipped recipes, which --config takes by name", lambda parser: None),
    "prepare": ("write a data set as .beton files for FFCV", _prepare),
    "extract": ("turn class folders into features", _extract),
    "doctor": ("build the kernels, check them, and report the back end", _doctor),
}
