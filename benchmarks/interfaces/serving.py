"""A model's way from photos through Lightning to `Predictor`, ONNX and the C library."""

import ctypes
import logging
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import lightning
import timm
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks.common import runtimes
from benchmarks.inference import deploy
from benchmarks.interfaces import networks
from benchmarks.interfaces.case import CLASSES, Inputs, Race, case
from lit_shift import optimize_for_inference
from lit_shift.data import ImageFolderDataModule
from lit_shift.inference import Predictor
from lit_shift.inference.export import onnx_bytes
from lit_shift.inference.export_cpp import planned, write_cpp
from lit_shift.preprocessing import jpeg
from lit_shift.preprocessing.record import Preprocessing
from lit_shift.storage import checkpoint as checkpoints
from lit_shift.training import Classifier


def quiet_trainer(inputs: Inputs, **options: Any) -> lightning.Trainer:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    options |= {"enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(accelerator="cpu", default_root_dir=inputs.new_path(), **options)


def trained(inputs: Inputs) -> tuple[nn.Module, Preprocessing]:
    stored = checkpoints.read(str(inputs.checkpoint()))
    return checkpoints.model_of(stored), checkpoints.preprocessing_of(stored)


def on_threads(function: Any, items: list) -> list:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return [*pool.map(function, items)]


@torch.no_grad()
def by_hand(model: Any, record: Preprocessing, photos: list[Path]) -> Tensor:
    """The outputs, through torchvision's transforms on all cores."""
    resize = transforms.Resize(
        record.image_size, transforms.InterpolationMode(record.interpolation)
    )
    steps = [Image.open, ImageOps.exif_transpose, resize, transforms.CenterCrop(record.crop_size)]
    read = transforms.Compose([*steps, transforms.PILToTensor()])
    batches = torch.stack(on_threads(read, photos)).split(32)
    return torch.cat(
        [model(transforms.Normalize(record.mean, record.std)(x / 255)) for x in batches]
    )


def _predictor(inputs: Inputs, work: str, photos: list[Path]) -> Race:
    model, record = trained(inputs)
    fast, batches = optimize_for_inference(model), record.inputs(photos).split(32)
    limits = {
        "the network": lambda: [*map(fast, batches)],
        "the decoder": lambda: on_threads(lambda path: len(jpeg.decoded(Image.open(path))), photos),
    }
    ours = partial(Predictor(inputs.checkpoint()).probabilities, photos)
    theirs = {"torchvision": lambda: by_hand(fast, record, photos).softmax(1)}
    return Race(f"{len(photos):,} {work}", ours, theirs, limits=limits)


@case
def predictor_small_photos(inputs: Inputs) -> Race:
    return _predictor(inputs, "of 213 × 160", inputs.photos(inputs.count(100))[1])


@case
def predictor_phone_photos(inputs: Inputs) -> Race:
    return _predictor(inputs, "of 4032 × 3024", inputs.photos(inputs.count(2), (4032, 3024))[1])


@case
def predictor_embeddings(inputs: Inputs) -> Race:
    (model, record), photos = trained(inputs), inputs.photos(inputs.count(100))[1]
    model.reset_classifier(0)
    ours = partial(Predictor(inputs.checkpoint()).embeddings, photos)
    theirs = partial(by_hand, optimize_for_inference(model), record, photos)
    return Race(f"{len(photos):,} photos", ours, {"torchvision": theirs})


@case
def lightning_fit(inputs: Inputs) -> Race:
    root, photos = inputs.photos(inputs.count(100))

    def ours() -> None:
        data = ImageFolderDataModule(root, 32, 36, 32, loader="torch")
        quiet_trainer(inputs, max_epochs=1).fit(Classifier(num_classes=CLASSES), data)

    def loop() -> None:
        model = timm.create_model("addressnet_20", num_classes=CLASSES)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        steps = [transforms.Resize(36), transforms.RandomCrop(32), transforms.ToTensor()]
        for x, y in DataLoader(datasets.ImageFolder(root, transforms.Compose(steps)), 32, True):
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()

    return Race(f"An epoch of {len(photos):,} photos", ours, {"A loop": loop}, tolerance=None)


@case
def lightning_save_and_resume(inputs: Inputs) -> Race:
    classes, path = inputs.count(5_000), inputs.new_path("saved.ckpt")
    new = partial(Classifier, "enhanced_addressnet_a", classes)
    loader = DataLoader([(torch.randn(3, 32, 32), 0)] * 2, 2)
    trainer = quiet_trainer(inputs, max_steps=1, logger=False, enable_checkpointing=False)
    trainer.fit(module := new(), loader)

    def ours() -> None:
        trainer.save_checkpoint(path)
        resumed = quiet_trainer(inputs, max_steps=1, logger=False, enable_checkpointing=False)
        resumed.fit(new(), loader, ckpt_path=path, weights_only=True)

    def plain() -> None:
        torch.save([module.model.state_dict(), trainer.optimizers[0].state_dict()], path)
        timm.create_model("enhanced_addressnet_a", num_classes=classes).load_state_dict(
            torch.load(path)[0]
        )

    return Race(f"{classes:,} classes", ours, {"torch.save and load": plain}, tolerance=None)


@case
def onnx_file(inputs: Inputs) -> Race:
    name = "addressnet_20"
    model, (work, x) = runtimes.realistic(name)[0], networks.images(inputs.count(1), networks.SMALL)
    if not (plain := inputs.work / "plain.onnx").exists():
        plain.write_bytes(onnx_bytes(model, networks.images(2, networks.SMALL)[1]))
    ours, theirs = (
        runtimes.in_onnx_runtime(g, x) for g in (networks.graph(inputs, name, model), plain)
    )
    return Race(work, ours, {"torch.onnx.export": theirs})


@case
def c_library(inputs: Inputs) -> Race:
    name, folder = "enhanced_addressnet_a", inputs.new_path()
    model, (work, x) = runtimes.realistic(name)[0], networks.images(inputs.count(1), networks.LARGE)
    write_cpp(planned(model), Preprocessing.of_timm_model(model), folder)
    library = ctypes.CDLL(str(deploy.built(inputs.work, "release") / "liblit_shift.so"))
    library.lit_shift_load.restype = pointer = ctypes.c_void_p
    loaded = pointer(library.lit_shift_load(bytes(folder / "model.bin"), torch.get_num_threads()))

    def ours() -> Tensor:
        logits = torch.empty(len(x), model.num_classes)
        for image, out in zip(x, logits, strict=True):
            source, target = pointer(image.data_ptr()), pointer(out.data_ptr())
            library.lit_shift_forward(loaded, source, *image.shape, target, len(out))
        return logits

    theirs = runtimes.in_onnx_runtime(networks.graph(inputs, name, model), x)
    return Race(work, ours, {"ONNX Runtime": theirs})
