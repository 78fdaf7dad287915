"""Made format_1.tar.xz. It runs at commit 435dc9a, with FFCV, in an empty folder.

The archive holds made-up photos, every kind of file that the commit stored, and its answers.
"""

import contextlib
import io
import json
import shutil
import tarfile
from pathlib import Path

import lightning
import numpy as np
import torch
from PIL import Image

from lit_shift.cli.main import main
from lit_shift.data import FeatureDataModule, ImageFolderDataModule
from lit_shift.training import Classifier

TINY = {"stages": [[12, 2, 1, 2, 2], [24, 1, 2, 2, 2]], "stem_width": 6}
SIZES = [(41, 30), (30, 47), (25, 25), (190, 131)]  # the last is decoded at a reduced scale


def run(*args):
    with contextlib.redirect_stdout(printed := io.StringIO()):
        main(list(args))
    return printed.getvalue()


def fit(name, *options):
    run("fit", *options, "--data.loader=torch", "--data.batch_size=4", "--trainer.max_epochs=2")
    Path("runs/version_0/checkpoints/last.ckpt").rename(f"{name}.ckpt")
    Path("runs/version_0/config.yaml").rename(f"{name}.yaml")
    shutil.rmtree("runs")
    run("export", f"{name}.ckpt", f"{name}_folder")
    lines = run("predict", f"{name}.ckpt", "photos/val", "--json").splitlines()
    answers[name] = {line["file"]: line["top"] for line in map(json.loads, lines)}


def validate(name, data):
    module = Classifier.load_from_checkpoint(f"{name}.ckpt", weights_only=True).eval()
    x = torch.cat([x for x, _ in data.val_dataloader()])
    trainer = lightning.Trainer(logger=False, enable_checkpointing=False)
    return {**trainer.validate(module, data)[0], "logits": module(x).tolist()}


answers, random = {}, np.random.default_rng(0)
for split in ("train", "val"):
    for label, name in enumerate(["apple", "bear", "café"]):
        Path("photos", split, name).mkdir(parents=True)
        for number, size in enumerate(SIZES):
            coarse = random.integers(0, 180, (6, 6, 3), np.uint8)
            coarse[..., label] += 75
            Image.fromarray(coarse).resize(size).save(f"photos/{split}/{name}/{number}.jpg")

sizes = ["--data.image_size=19", "--data.crop_size=16", "--data.mean=[0.4,0.5,0.6]"]
model = [f"--model.model_kwargs={json.dumps(TINY)}", "--seed_everything=0"]
fit("images", *model, "--data=lit_shift.data.ImageFolderDataModule", "--data.root=photos", *sizes)
run("export", "images.ckpt", "images.onnx")
run("extract", "photos", "extracted", "--model=addressnet_20")
fit("features", "--config=imagenet10k/hashed", "--data.root=extracted", "--model.lr=0.1")
run("prepare", "images", "photos", "prepared_images", "--image-size=19")
run("prepare", "features", "extracted", "prepared_features")
for root in ("photos", "prepared_images"):
    loader = "torch" if root == "photos" else "ffcv"
    data = ImageFolderDataModule(root, 4, 19, 16, mean=[0.4, 0.5, 0.6], loader=loader)
    answers[root] = validate("images", data)
for root in ("extracted", "prepared_features"):
    loader = "torch" if root == "extracted" else "ffcv"
    answers[root] = validate("features", FeatureDataModule(root, loader=loader))
Path("answers.json").write_text(json.dumps(answers))

with tarfile.open("format_1.tar.xz", "w:xz") as archive:
    for path in sorted({*Path().glob("[!.]*")} - {Path("format_1.tar.xz")}):
        archive.add(path)
