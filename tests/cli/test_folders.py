"""Runs on a folder of classes, resumed from checkpoints that read that folder otherwise."""

import json
import warnings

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


@pytest.mark.filterwarnings("ignore:left out")
def test_a_checkpoint_keeps_its_numbering_and_warns_of_another_split(tmp_path, monkeypatch):
    (write_photos(tmp_path / "photos", train=4) / "train/New folder").mkdir()
    model = ["--model.name=addressnet_20", f"--model.model_kwargs={json.dumps(TINY)}"]
    with monkeypatch.context() as earlier:  # every folder is a class, and no split is recorded
        earlier.setattr(folders, "class_names", folders.folder_names)
        earlier.setattr(ImageFolderDataModule, "state_dict", lambda _: {})
        main(["fit", *OPTIONS, *model, "--trainer.max_epochs=1"])
    with pytest.warns(UserWarning, match="the held-out split has changed"):
        main(["fit", *OPTIONS, "--trainer.max_epochs=2", "--ckpt_path", LAST.format(0)])
    assert torch.load(LAST.format(1))["lit_shift"]["data"]["classes"] == ["New folder", *CLASSES]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the held-out split")
        main(["validate", *OPTIONS, "--ckpt_path", LAST.format(1)])
    data = ImageFolderDataModule(**DATA, loader="torch")
    trainer = Trainer(accelerator="cpu", logger=False)
    trainer.validate(Classifier.load_from_checkpoint(LAST.format(1)), data)
    assert data.split("train").labels.unique().tolist() == [1, 2, 3]
