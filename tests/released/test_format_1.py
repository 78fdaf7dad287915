"""Files that commit 435dc9a wrote give the answers that they gave. See make_format_1.py."""

import json
import os
import sys
import tarfile
import warnings
from pathlib import Path

import onnxruntime
import pytest
import timm
import torch
from lightning.pytorch import Trainer

from lit_shift.cli import trainer
from lit_shift.cli.main import main
from lit_shift.data import FeatureDataModule, ImageFolderDataModule
from lit_shift.inference import Predictor
from lit_shift.training import Classifier

CPU = "--trainer.accelerator=cpu"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("format_1"), filter="data")
    return folder


@pytest.fixture
def answers(files, tmp_path, monkeypatch):
    for path in files.iterdir():
        os.symlink(path, tmp_path / path.name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["lit-shift"])
    monkeypatch.setattr(trainer, "keep_freed_memory", lambda: None)
    return json.loads(Path("answers.json").read_text())


def assert_predicts(path, expected, tolerance):
    for found, top in zip(Predictor(path)(expected), expected.values(), strict=True):
        assert dict(found) == pytest.approx(top, abs=tolerance)


@pytest.mark.timm
# Features pass through float16.
@pytest.mark.parametrize(("name", "tolerance"), [("images", 1e-5), ("features", 1e-3)])
def test_checkpoints_and_folders_predict_as_before(answers, name, tolerance):
    main(["export", f"{name}.ckpt", "again"])
    for path in (f"{name}.ckpt", f"{name}_folder", "again"):
        assert_predicts(path, answers[name], tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("root", ["photos", "prepared_images", "extracted", "prepared_features"])
def test_data_and_checkpoints_validate_as_before(answers, root):
    name = "images" if root in ("photos", "prepared_images") else "features"
    kind = ImageFolderDataModule if name == "images" else FeatureDataModule
    data = kind(root, num_workers=0, loader="ffcv" if "prepared" in root else "torch")
    module = Classifier.load_from_checkpoint(f"{name}.ckpt").eval()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = Trainer(accelerator="cpu", logger=False).validate(module, data, verbose=False)[0]
    assert any("stored as JPEG" in str(w.message) for w in caught) == (root == "prepared_images")
    logits = torch.tensor(answers[root].pop("logits"))
    assert found.pop("val/unchecked") == 12
    assert found == pytest.approx(answers[root], abs=1e-5)
    if "prepared" not in root:
        x = torch.cat([x for x, _ in data.val_dataloader()])
        exported = timm.create_model(f"local-dir:{name}_folder", pretrained=True).eval()
        for model in (module, exported):
            torch.testing.assert_close(model(x), logits, atol=1e-4, rtol=0)
    if root == "photos":
        in_onnx = onnxruntime.InferenceSession("images.onnx").run(None, {"input": x.numpy()})[0]
        torch.testing.assert_close(torch.from_numpy(in_onnx), logits, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "root"), [("images", "photos"), ("features", "extracted")])
def test_the_command_line_validates_and_resumes_them(answers, name, root, capsys):
    main(
        ["validate", "--ckpt_path", f"{name}.ckpt", "--data.root", root, "--data.loader=torch", CPU]
    )
    assert str(answers[root]["val/loss"])[:6] in capsys.readouterr().out
    more = ["--trainer.max_epochs=3", "--trainer.default_root_dir=more", CPU]
    main(["fit", "--ckpt_path", f"{name}.ckpt", "--config", f"{name}.yaml", *more])
    before, after = map(torch.load, (f"{name}.ckpt", "more/version_0/checkpoints/last.ckpt"))
    assert after["global_step"] == 9 and after["state_dict"].keys() == before["state_dict"].keys()
    assert after["lit_shift"]["data"].items() >= before["lit_shift"]["data"].items()
    assert after["lit_shift"]["data"].get("crop_mode") == ("square" if name == "images" else None)
