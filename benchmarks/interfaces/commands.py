"""The command line. Its start is timed in new processes, and its other work in this one."""

import contextlib
import io
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from torchvision.transforms.functional import center_crop, resize

from benchmarks.interfaces.case import Command, Inputs, Race, case
from benchmarks.interfaces.serving import by_hand, on_threads, trained
from lit_shift import optimize_for_inference
from lit_shift.cli.main import main
from lit_shift.preprocessing.record import Preprocessing

SCRIPT = """
import sys, lit_shift, timm, torch
from PIL import Image
model = timm.create_model("addressnet_20", num_classes=5, checkpoint_path=sys.argv[1]).eval()
transform = timm.data.create_transform(56, crop_pct=0.875)
print(model(transform(Image.open(sys.argv[2]))[None]).argmax())
"""


def _start(inputs: Inputs, work: str, ours: Command, **alternatives: Command) -> Race | None:
    limits = {"`import torch`": Command(inputs, "-c", "import torch")}
    return Race(work, ours, alternatives, None, limits) if inputs.scale <= 1 else None


def _lit_shift(*args: Any) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        main([*map(str, args)])


@case
def first_use(inputs: Inputs) -> Race | None:
    code = "import lit_shift, torch; lit_shift.address_shift(torch.ones(1, 4, 2, 2))"
    ours = Command(inputs, "-c", code, env=lambda: {"LIT_SHIFT_CACHE": str(inputs.new_path())})
    return _start(inputs, "Importing and compiling", ours)


@case
def command_help(inputs: Inputs) -> Race | None:
    return _start(inputs, "A process", Command(inputs, "-m", "lit_shift_launcher", "--help"))


@case
def command_predict_one(inputs: Inputs) -> Race | None:
    args = inputs.checkpoint(), inputs.photos(1)[1][0]
    ours, script = (
        Command(inputs, *own, *args)
        for own in (("-m", "lit_shift_launcher", "predict"), ("-c", SCRIPT))
    )
    return _start(inputs, "A process", ours, **{"A script with timm": script})


def _classify(inputs: Inputs, photos: list[Path]) -> None:
    model, record = trained(inputs)
    by_hand(optimize_for_inference(model), record, photos).softmax(1).topk(5)


@case
def command_predict_folder(inputs: Inputs) -> Race:
    root, photos = inputs.photos(inputs.count(100))
    ours = partial(_lit_shift, "predict", inputs.checkpoint(), root)
    return Race(
        f"{len(photos):,} photos", ours, {"torchvision": partial(_classify, inputs, photos)}, None
    )


@case
def command_evaluate(inputs: Inputs) -> Race:
    (root, photos), checkpoint = inputs.photos(inputs.count(100)), inputs.checkpoint()
    return Race(
        f"{len(photos):,} photos",
        lambda: _lit_shift("evaluate", checkpoint, root, "--out", inputs.new_path()),
        {"torchvision, with no report": partial(_classify, inputs, photos)},
        tolerance=None,
    )


@case
def command_extract(inputs: Inputs) -> Race:
    root, photos = inputs.photos(inputs.count(100))

    def loop() -> None:
        model = timm.create_model("addressnet_20", pretrained=True, num_classes=0).eval()
        rows = by_hand(optimize_for_inference(model), Preprocessing.of_timm_model(model), photos)
        np.save(inputs.new_path(), rows.half().numpy())

    return Race(
        f"{len(photos):,} photos",
        lambda: _lit_shift("extract", root, inputs.new_path(), "--model=addressnet_20"),
        {"torchvision": loop},
        tolerance=None,
    )


@case
def command_prepare(inputs: Inputs) -> Race:
    root, photos = inputs.photos(inputs.count(100))

    def square(path: Path) -> np.ndarray:
        return np.asarray(center_crop(resize(Image.open(path), 128), 128))

    return Race(
        f"{len(photos):,} photos",
        lambda: _lit_shift("prepare", "images", root, inputs.new_path(), "--image-size=128"),
        {"Pillow, to an array": lambda: np.save(inputs.new_path(), on_threads(square, photos))},
        tolerance=None,
    )


@case
def command_export(inputs: Inputs) -> Race | None:
    (model, record), checkpoint = trained(inputs), inputs.checkpoint()
    example, shapes = torch.randn(2, *record.shape()), ({0: torch.export.Dim("batch")},)
    plain = partial(torch.onnx.export, model, (example,), dynamic_shapes=shapes, verbose=False)
    if inputs.scale > 1:
        return None
    # Loading the exporter takes seconds, which only the side that runs first would pay.
    torch.onnx.export(torch.nn.Conv2d(3, 3, 1).eval(), (example,), verbose=False)
    return Race(
        "To ONNX",
        lambda: _lit_shift("export", checkpoint, inputs.new_path("model.onnx")),
        {"torch.onnx.export": lambda: plain(inputs.new_path("model.onnx"))},
        tolerance=None,
    )
