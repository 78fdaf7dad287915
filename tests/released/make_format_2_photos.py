"""Made format_2_photos.tar.xz. It runs at commit dc8c57b, with FFCV, in an empty folder.

The photos have colour profiles and deep grey, and no validation folder. The archive holds them,
every kind of file that was made of them, and its answers.
"""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from lit_shift.cli.main import main
from lit_shift.data import ImageFolderDataModule
from lit_shift.inference import Predictor
from tests.samples import CLASSES, TINY, photo, save_zero_is_white, swapping_profile


def fit(name, *options):
    main(["fit", *options, "--data.loader=torch", "--data.batch_size=4", "--trainer.max_epochs=2"])
    checkpoint = torch.load("runs/version_0/checkpoints/last.ckpt")
    del checkpoint["callbacks"]  # they name this folder
    checkpoint["lit_shift"]["data_module"]["options"]["root"] = name
    torch.save(checkpoint, f"{name}.ckpt")
    shutil.rmtree("runs")
    main(["export", f"{name}.ckpt", f"{name}_folder"])
    answers[name] = Predictor(f"{name}.ckpt").probabilities(files).tolist()


for label, name in enumerate(CLASSES):
    (folder := Path("photos", name)).mkdir(parents=True)
    for number in range(3):
        photo(label, number, (12, 9)).save(folder / f"{number}.png", icc_profile=swapping_profile())
    grey = np.asarray(photo(label, 3, (12, 10)).convert("L"), "u2") * (3 + 5 * label)
    save_zero_is_white(grey, folder / "inverted.tif")
    grey[4, 4] = 65535
    Image.fromarray(grey).save(folder / "hot.png")

answers, files = {}, sorted(Path("photos").glob("*/*"))
sizes = ["--data.image_size=9", "--data.crop_size=8", "--data.val_fraction=0.4"]
model = [f"--model.model_kwargs={json.dumps(TINY)}", "--seed_everything=0", "--model.lr=0.01"]
fit("photos", *model, "--data=lit_shift.data.ImageFolderDataModule", "--data.root=photos", *sizes)
main(["extract", "photos", "extracted", "--model=addressnet_20"])
fit("extracted", "--config=imagenet10k/dense", "--data.root=extracted", "--model.lr=0.1")
main(["prepare", "images", "photos", "prepared", "--image-size=9", "--val-fraction=0.4"])
held = ImageFolderDataModule("photos", val_fraction=0.4).split("val")
answers["held_out"] = [files.index(held.path(index)) for index in range(len(held.labels))]
Path("answers.json").write_text(json.dumps(answers))

with tarfile.open("format_2_photos.tar.xz", "w:xz") as archive:
    for path in sorted({*Path().glob("[!.]*")} - {Path("format_2_photos.tar.xz")}):
        archive.add(path)
