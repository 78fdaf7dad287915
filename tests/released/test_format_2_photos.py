"""Files of commit dc8c57b read and split photos as they did. See make_format_2_photos.py."""

import csv
import json
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer

from lit_shift.cli import trainer
from lit_shift.cli.main import main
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


@pytest.mark.timm
# Features pass through float16.
@pytest.mark.parametrize(("name", "tolerance"), [("photos", 1e-5), ("extracted", 1e-3)])
def test_checkpoints_and_folders_predict_as_before(answers, name, tolerance):
    for path in (f"{name}.ckpt", f"{name}_folder"):
        found = Predictor(path).probabilities(files())
        torch.testing.assert_close(found, answers[name], atol=tolerance, rtol=0)


def test_a_prepared_folder_says_how_its_photos_were_read_and_split(answers):
    data = ImageFolderDataModule("prepared")
    assert data.description()["colour"] == "stored" and data.held_out() == ("name", 0.4)


def test_it_validates_on_the_same_pixels_of_the_same_photos(answers):
    data = ImageFolderDataModule("photos", val_fraction=0.4, num_workers=0, loader="torch")
    module = Classifier.load_from_checkpoint("photos.ckpt")
    (found,) = Trainer(accelerator="cpu", logger=False).validate(module, data, verbose=False)
    assert found["val/loss"] == pytest.approx(held_out_loss(answers), abs=1e-5)
    assert found["val/unchecked"] == len(answers["held_out"])


def test_evaluate_and_later_runs_keep_its_split(answers, capsys):
    held = [str(files()[index]) for index in answers["held_out"]]
    main(["evaluate", "photos.ckpt", "photos", "--out=first"])
    assert "on 9 photos in photos, leaving out 6 " in capsys.readouterr().out
    data = ["--data=ImageFolderDataModule", "--data.root=photos", "--data.val_fraction=0.5"]
    more = [*data, "--data.loader=torch", "--data.num_workers=0", "--trainer.accelerator=cpu"]
    main(["fit", *more, "--ckpt_path=photos.ckpt", "--trainer.max_epochs=3"])
    main(["fit", *more, "--model.initial_checkpoint=photos.ckpt", "--trainer.max_epochs=1"])
    for run, colour in enumerate(["stored", "srgb"]):
        path = f"runs/version_{run}/checkpoints/last.ckpt"
        assert torch.load(path)["lit_shift"]["data"]["colour"] == colour
        main(["evaluate", path, "photos", f"--out={run}"])
    for out in ("first", "0", "1"):
        with open(f"{out}/predictions.csv", encoding="utf-8-sig") as file:
            assert [row["file"] for row in csv.DictReader(file)] == held
    record = Path("prepared/lit_shift.json")
    record.write_text(record.read_text().replace("by_name", "by_content"))
    with pytest.raises(SystemExit, match=r"by their content, and the model's run .* by their name"):
        main(["validate", "--ckpt_path=photos.ckpt", "--data.root=prepared"])
