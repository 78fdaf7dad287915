"""Runs on a folder of classes, and the commands that come after them."""

import json

import pytest
import torch
from lightning.pytorch import Trainer

from lit_shift.cli.main import main
from lit_shift.data import ImageFolderDataModule, folders
from lit_shift.training import Classifier
from tests.samples import CLASSES, TINY, write_photos

LAST = "runs/version_{}/checkpoints/last.ckpt"
DATA = {"root": "photos/train", "image_size": 8, "crop_size": 8, "num_workers": 0}
OPTIONS = ["--data=ImageFolderDataModule", "--data.loader=torch", "--trainer.accelerator=cpu"]
OPTIONS += [f"--data.{key}={value}" for key, value in DATA.items()]
MODEL = ["--model.name=addressnet_20", f"--model.model_kwargs={json.dumps(TINY)}"]
FIT = ["fit", *OPTIONS, *MODEL, "--trainer.max_epochs=1", "--data.val_fraction=0.4"]


@pytest.fixture
def root(tmp_path):
    return write_photos(tmp_path / "photos", train=6) / "train"


@pytest.mark.filterwarnings("ignore:left out")
def test_a_checkpoint_keeps_its_numbering(root, monkeypatch):
    (root / "New folder").mkdir()
    with monkeypatch.context() as earlier:  # every folder is a class
        earlier.setattr(folders, "class_names", folders.folder_names)
        main(FIT)
    main([*FIT, "--trainer.max_epochs=2", "--ckpt_path", LAST.format(0)])
    assert torch.load(LAST.format(1))["lit_shift"]["data"]["classes"] == ["New folder", *CLASSES]
    data = ImageFolderDataModule(**DATA, loader="torch")
    trainer = Trainer(accelerator="cpu", logger=False)
    trainer.validate(Classifier.load_from_checkpoint(LAST.format(1)), data)
    assert data.split("train").labels.unique().tolist() == [1, 2, 3]
