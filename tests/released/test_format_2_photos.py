"""Files of commit dc8c57b read and split photos as they did. See make_format_2_photos.py."""

import json
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer

from lit_shift.cli import trainer
from lit_shift.data import ImageFolderDataModule
from lit_shift.inference import Predictor
from lit_shift.training import Classifier


@pytest.fixture
def answers(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format_2_photos.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["lit-shift"])
    monkeypatch.setattr(trainer, "keep_freed_memory", lambda: None)
    return {k: torch.tensor(v) for k, v in json.loads(Path("answers.json").read_text()).items()}


def files():
    return sorted(Path("photos").glob("*/*"))


def held_out_loss(answers):
    held = answers["held_out"]
    return -answers["photos"][held, held // 5].log().mean().item()


# Features pass through float16.
@pytest.mark.parametrize(("name", "tolerance"), [("photos", 1e-5), ("extracted", 1e-3)])
def test_checkpoints_and_folders_predict_as_before(answers, name, tolerance):
    for path in (f"{name}.ckpt", f"{name}_folder"):
        found = Predictor(path).probabilities(files())
        torch.testing.assert_close(found, answers[name], atol=tolerance, rtol=0)


@pytest.mark.parametrize(("root", "loader"), [("photos", "torch"), ("prepared", "ffcv")])
def test_it_validates_on_the_same_pixels_of_the_same_photos(answers, root, loader):
    data = ImageFolderDataModule(root, val_fraction=0.4, num_workers=0, loader=loader)
    module = Classifier.load_from_checkpoint("photos.ckpt")
    (found,) = Trainer(accelerator="cpu", logger=False).validate(module, data, verbose=False)
    assert found["val/loss"] == pytest.approx(held_out_loss(answers), abs=1e-5)
