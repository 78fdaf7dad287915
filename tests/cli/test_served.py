"""What validation reported is what every other way of using the model gives."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from lightning.pytorch import Trainer
from PIL import Image

from lit_shift.cli.main import main
from lit_shift.data import FeatureDataModule, ImageFolderDataModule
from lit_shift.inference import Predictor
from lit_shift.training import Classifier
from tests.samples import CLASSES, TINY, write_features

LAST = "runs/version_0/checkpoints/last.ckpt"
CPU = "--trainer.accelerator=cpu"
OWN = {"mean": [0.1, 0.2, 0.3], "std": [0.9, 0.8, 0.7], "interpolation": "bicubic"}
SMALL_VIT = {"img_size": 16, "patch_size": 8, "depth": 1, "embed_dim": 24}


@pytest.fixture
def seen(monkeypatch):
    """The probabilities of each batch that validation or testing has seen."""
    batches, evaluate = [], Classifier._evaluate

    def recording(self, split, batch):
        batches.append((logits := evaluate(self, split, batch)).softmax(1))
        return logits

    monkeypatch.setattr(Classifier, "_evaluate", recording)
    return batches


@pytest.fixture
def photos():
    """Noise, in which one pixel's shift shows, in shapes that round in every way."""
    random = np.random.default_rng(0)
    for split in ("train", "val"):
        for name in CLASSES:
            Path("photos", split, name).mkdir(parents=True)
            for number in range(4):
                pixels = random.integers(0, 256, (*random.integers(20, 90, 2), 3), np.uint8)
                Image.fromarray(pixels).save(f"photos/{split}/{name}/{number}.jpg")
    return sorted(Path("photos/val").rglob("*.jpg"))


def fit(*options):
    data = ["--data=ImageFolderDataModule", "--data.root=photos", "--data.num_workers=0"]
    main(["fit", CPU, "--trainer.max_epochs=1", "--model.lr=0.001", *data, *options])


def pretrained(name, **arguments):
    model = timm.create_model(name, pretrained_cfg_overlay={**OWN, "crop_pct": 0.8}, **arguments)
    torch.nn.init.normal_(model.get_classifier().weight)
    timm.models.save_for_hf(model, "start", safe_serialization=True)
    return ["--model.name=local-dir:start", '--model.model_kwargs={"pretrained": true}']


@pytest.mark.parametrize("loader", ["torch", "ffcv"])
def test_photos(photos, seen, loader, capsys):
    model = pretrained("vit_tiny_patch16_224", num_classes=3, **SMALL_VIT)
    fit(*model, f"--data.loader={loader}", "--data.jpeg_quality=10")
    reported, record = seen[-1], torch.load(LAST)["lit_shift"]["data"]
    sizes = {"image_size": 20, "crop_size": 16, "crop_mode": "center"}
    assert record == {"classes": CLASSES, "colour": "srgb", **OWN, **sizes}
    shutil.rmtree("start")
    main(["test", CPU, "--ckpt_path", LAST, "--data.loader=torch", "--data.num_workers=0"])
    main(["export", LAST, "folder"])
    capsys.readouterr()
    main(["predict", "folder", "photos/val", "--json"])
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    printed = torch.tensor([[line["top"][name] for name in CLASSES] for line in lines])
    exported = timm.create_model("local-dir:folder", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(exported))
    in_timm = exported(torch.stack([transform(Image.open(path)) for path in photos])).softmax(1)
    for served in (seen[-1], printed, Predictor(LAST).probabilities(photos), in_timm):
        torch.testing.assert_close(served, reported)


@pytest.mark.filterwarnings("ignore:.*Pretrained")
def test_a_grey_model_and_spare_outputs(photos, seen):
    arguments = json.dumps({**TINY, "in_chans": 1})
    sizes = ["--data.image_size=12", "--data.crop_size=9", "--data.loader=torch"]
    fit(f"--model.model_kwargs={arguments}", "--model.num_classes=9", *sizes)
    torch.testing.assert_close(Predictor(LAST).probabilities(photos), seen[-1])
    with pytest.warns(UserWarning, match="trained with: image_size 14 for 12, crop_size 10 for 9"):
        main(["validate", CPU, "--ckpt_path", LAST, "--data.image_size=14", *sizes[2:]])


def test_a_size_that_the_model_cannot_take_is_named(photos):
    with pytest.raises(SystemExit, match=r"only images of shape \[3, 16, 16\].*\[3, 12, 12\]"):
        fit(*pretrained("vit_tiny_patch16_224", **SMALL_VIT), "--data.crop_size=12")


@pytest.mark.parametrize(
    ("given", "model", "expected"),
    [
        ({}, {}, (256, 224)),
        ({"crop_size": 32}, {}, (256, 32)),
        ({"image_size": 64}, {}, (64, 56)),
        ({"crop_size": 448}, {}, (512, 448)),
        ({}, {"image_size": 235, "crop_size": 224}, (235, 224)),
        ({"image_size": 256}, {"image_size": 235, "crop_size": 224}, (256, 224)),
        ({"crop_size": 64}, {"image_size": 40, "crop_size": 32}, (80, 64)),
        ({"image_size": 256}, {"image_size": 32, "crop_size": 32}, (256, 256)),
    ],
)
def test_a_size_that_is_left_out_follows_the_other(photos, given, model, expected):
    data = ImageFolderDataModule("photos", **given)
    data.follow(type(data.followed)(**model), is_trained=False)
    assert (data.image_size, data.crop_size) == expected


def test_validate_keeps_the_runs_split(photos, seen):
    sizes = ["--data.image_size=8", "--data.loader=torch", "--data.val_fraction=0.5"]
    fit(f"--model.model_kwargs={json.dumps(TINY)}", "--data.root=photos/train", *sizes)
    shutil.move("photos/train", "moved")
    main(["validate", "--data.root", "moved", "--ckpt_path=last", CPU, "--data.loader=torch"])
    torch.testing.assert_close(seen[-1], seen[-2])


@pytest.mark.parametrize("head", ["null", '{"num_active": 3, "exact_eval": false}'])
def test_raw_features(seen, head, capsys):
    root = write_features(Path("features"), classes=12)
    options = ["--data.root=features", "--data.loader=torch", f"--model.head={head}", CPU]
    main(["fit", "--config=imagenet10k/dense", *options, "--model.lr=0.01"])
    reported, file = seen[-1], root / "test_features.npy"
    raw = torch.from_numpy(np.load(file)).float()
    module = Classifier.load_from_checkpoint(LAST).eval()
    loader = FeatureDataModule(root, loader="torch").val_dataloader()
    Trainer(accelerator="cpu", logger=False).validate(module, loader, verbose=False)
    answers = [seen[-1], module(raw).softmax(1), Predictor(LAST).probabilities(file)]
    np.save(root / "train_features.npy", np.load(root / "train_features.npy") * 2 + 9)
    main(["validate", "--ckpt_path", LAST, CPU, "--data.loader=torch"])
    answers.append(seen[-1])
    if head == "null":
        main(["export", LAST, "folder"])
        sizes = {"in_features": 32, "num_classes": 12}
        for model in (
            timm.create_model("local-dir:folder", pretrained=True),
            timm.create_model("softmax_layer", checkpoint_path=LAST, **sizes),
        ):
            answers.append(model(raw).softmax(1))
        answers.append(Predictor("folder").probabilities(raw.numpy()))
    for served in answers:
        torch.testing.assert_close(served, reported)
    capsys.readouterr()
    main(["predict", LAST, str(file), "--top=1"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[2].startswith(f"{file}[2]: {reported[2].argmax()} ") and len(lines) == len(raw)
    for wrong, cause in ((raw[:, 1:], "rows of 32 features"), (raw / 0, "row 0 .* not a finite")):
        with pytest.raises(ValueError, match=cause):
            Predictor(LAST)(wrong)
    with pytest.raises(ValueError, match="cannot take images"):
        Predictor(LAST)(Image.new("RGB", (8, 8)))


def test_a_cosine_head(photos, seen, capsys):
    sizes = ["--data.image_size=8", "--data.loader=torch"]
    head = "--model.head={cosine: true, scale: 5, arc_margin: 0.3}"
    fit(f"--model.model_kwargs={json.dumps(TINY)}", head, *sizes)
    reported, module = seen[-1], Classifier.load_from_checkpoint(LAST)
    batch = torch.randn(4, 3, 8, 8), torch.arange(4) % 3
    with torch.no_grad():
        plain = torch.nn.functional.cross_entropy(module(batch[0]), batch[1])
    assert module.compute_loss(batch) > plain + 0.5
    main(["export", LAST, "folder"])
    main(["export", LAST, "model.onnx"])
    capsys.readouterr()
    main(["predict", LAST, "photos/val", "--json"])
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    printed = torch.tensor([[line["top"][name] for name in CLASSES] for line in lines])
    exported = timm.create_model("local-dir:folder", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(exported))
    images = torch.stack([transform(Image.open(path)) for path in photos])
    (in_onnx,) = onnxruntime.InferenceSession("model.onnx").run(None, {"input": images.numpy()})
    answers = [printed, exported(images).softmax(1), torch.from_numpy(in_onnx).softmax(1)]
    for served in (*answers, Predictor("folder").probabilities(photos)):
        torch.testing.assert_close(served, reported)
    fit("--model.name=local-dir:folder", '--model.model_kwargs={"pretrained": true}', *sizes)
    main(["export", LAST.replace("_0", "_1"), "again"])
    torch.testing.assert_close(Predictor("again").probabilities(photos), seen[-1])
