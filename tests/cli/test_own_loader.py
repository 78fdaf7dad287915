"""A model whose loader was the user's own takes photos once it is told how to prepare them."""

import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

from lit_shift.cli.main import main
from lit_shift.inference import Predictor
from lit_shift.training import Classifier
from tests.samples import CLASSES, TINY, photo

PHOTO = photo(1)


def train(*steps):
    """Returns the photo as the loader makes it, and the model's probabilities for that."""
    x = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(0.4, 0.2)])(PHOTO)
    module = Classifier("addressnet_20", 3, TINY)
    trainer = Trainer(accelerator="cpu", max_steps=1, logger=False, enable_checkpointing=False)
    trainer.fit(module, DataLoader([(x, 0), (-x, 1)], 2))
    trainer.save_checkpoint("own.ckpt")
    return x, module.eval()(x[None]).softmax(1).detach()


def test_nothing_is_guessed(capsys):
    x, expected = train(transforms.Resize(12), transforms.CenterCrop(10))
    PHOTO.save("0.png")
    torch.testing.assert_close(Predictor("own.ckpt").probabilities(x), expected)
    with pytest.raises(ValueError, match="Give that loader's std, image_size, to Predictor"):
        Predictor("own.ckpt", mean=0.4)(PHOTO)
    for command in (["predict", "own.ckpt", "0.png"], ["export", "own.ckpt", "folder"]):
        with pytest.raises(SystemExit, match="as --mean, --std, --image-size"):
            main(command)

    told = ["--mean=0.4", "--std", "0.2", "0.2", "0.2", "--image-size=12", "--classes", *CLASSES]
    main(["export", "own.ckpt", "folder", *told])
    capsys.readouterr()
    main(["predict", "own.ckpt", "0.png", "--json", *told])
    top = json.loads(capsys.readouterr().out)["top"]
    torch.testing.assert_close(torch.tensor([[top[name] for name in CLASSES]]), expected)
    for predictor in (Predictor("own.ckpt", mean=0.4, std=0.2, image_size=12), Predictor("folder")):
        torch.testing.assert_close(predictor.probabilities([PHOTO, x]), expected.repeat(2, 1))
    assert "records no validation" in Path("folder/README.md").read_text("utf-8")

    for path, arguments, cause in [
        ("folder", {"image_size": 14}, "trained with image_size 12, not 14"),
        ("own.ckpt", {"mean": [124, 116, 104]}, "pixels run from 0 to 1"),
        ("own.ckpt", {"std": [1, 1]}, "one for each of 3 channels"),
        ("own.ckpt", {"image_size": (12, 12)}, "positive number of pixels"),
        ("own.ckpt", {"image_size": 8}, "below the crop of 10"),
        ("own.ckpt", {"classes": [*"abcd"]}, "up to 3 outputs"),
    ]:
        with pytest.raises(ValueError, match=cause):
            Predictor(path, **arguments)


def test_a_loader_that_scales_both_sides():
    _, expected = train(transforms.Resize((10, 10), Image.Resampling.BICUBIC))
    told = {"mean": 0.4, "std": 0.2, "crop_mode": "squash", "interpolation": "bicubic"}
    served = Predictor("own.ckpt", image_size=10, **told).probabilities(PHOTO)
    torch.testing.assert_close(served, expected)


def test_a_model_of_oblong_images_takes_prepared_ones_alone():
    x, expected = train(transforms.Resize((6, 10)))
    main(["export", "own.ckpt", "folder"])
    config = json.loads(Path("folder/config.json").read_text())["pretrained_cfg"]
    assert config["input_size"] == [3, 6, 10] and not {"mean", "std", "crop_pct"} & {*config}
    torch.testing.assert_close(Predictor("folder").probabilities(x), expected)
    with pytest.raises(ValueError, match=r"float tensors of shape \[3, 6, 10\]"):
        Predictor("folder")(PHOTO)
