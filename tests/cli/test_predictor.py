from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from lit_shift.cli.main import main
from lit_shift.data import CIFAR100DataModule
from lit_shift.inference import Predictor
from lit_shift.models.staged import StagedNet
from lit_shift.training import Classifier
from tests.samples import CLASSES
from tests.support import using_threads

LAST = "runs/version_0/checkpoints/last.ckpt"


def test_every_form_of_an_image_gives_one_answer(fit, cifar_folders, monkeypatch):
    main(fit)
    predictor, paths = Predictor(LAST, batch_size=3), sorted(cifar_folders.glob("test/*/*.png"))
    monkeypatch.setattr(StagedNet, "forward", None)  # it runs the optimized model
    expected = predictor.probabilities(paths)
    assert expected.shape == (7, 3) and len(expected.unique(dim=0)) == 7
    images = [Image.open(path) for path in paths]
    pixels = np.stack(images)
    tensors = torch.from_numpy(pixels).permute(0, 3, 1, 2)
    clear = [image.convert("RGBA") for image in images]
    mixed = [str(paths[0]), images[1], pixels[2], tensors[3], pixels[4:]]
    forms = [images, iter(paths), pixels, list(pixels), tensors, tensors.numpy(), clear, mixed]
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(predictor.probabilities, forms):
            assert torch.equal(found, expected)

    with using_threads(2):  # files are then decoded ahead
        assert torch.equal(predictor.probabilities([*paths, images[0]]), expected[[*range(7), 0]])
        outcomes = [*predictor.outcomes([*paths[:4], "absent.png", *paths[4:]], top=1)]
        assert "absent.png" in str(outcomes.pop(4)) and outcomes == predictor(paths, top=1)

    module = Classifier.load_from_checkpoint(LAST)
    loader = CIFAR100DataModule(cifar_folders, loader="torch").val_dataloader()
    assert torch.equal(predictor.probabilities(next(iter(loader))[0]), expected)
    rows = predictor.embeddings(paths)
    assert rows.shape == (7, 24) and predictor.embeddings([]).shape == (0, 24)
    torch.testing.assert_close(module.model.get_classifier()(rows).softmax(1), expected)

    ((best, second),) = predictor(paths[0], top=2)
    assert best == (CLASSES[expected[0].argmax()], expected[0].max().item())
    assert second.probability < best.probability and predictor([]) == []
    half = Predictor(LAST, torch.bfloat16).probabilities(paths)
    torch.testing.assert_close(half, expected, atol=0.01, rtol=0)
    for wrong, cause in (
        (pixels[0] / 255, "must be uint8"),
        (tensors / 255, "could be plain pixels"),
        (tensors.float(), "could be plain pixels"),
        (pixels[:, :, :, 0], r"got uint8 of shape \[7, 32, 32\]"),
        (pixels[0, :0], "shape"),
        (b"\xff\xd8", "got bytes"),
        (None, "got NoneType"),
        ("absent.png", r"cannot read the image absent\.png"),
    ):
        with pytest.raises(ValueError, match=cause):
            predictor(wrong)


def test_what_is_no_model_is_named():
    Path("text.ckpt").write_text("hello")
    torch.save({"state_dict": {}}, "other.ckpt")
    for path, cause in (
        ("absent.ckpt", "No such file"),
        ("text.ckpt", "it is damaged"),
        ("other.ckpt", "not written by lit_shift"),
        (".", "has no config.json"),
    ):
        with pytest.raises(ValueError, match=cause):
            Predictor(path)
