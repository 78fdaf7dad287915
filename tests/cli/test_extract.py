import numpy as np
import pytest
import timm
import torch
import torchvision

from lit_shift._errors import InputError
from lit_shift.cli.main import main
from lit_shift.data import FeatureDataModule
from lit_shift.preprocessing.extractor import Extractor
from tests.samples import CLASSES, photo, write_photos
from tests.support import using_threads


@pytest.fixture
def extract(tmp_path):
    write_photos(tmp_path / "photos", train=24, val=2)
    torch.save(timm.create_model("addressnet_20").state_dict(), tmp_path / "weights.pt")
    model = ["--model=addressnet_20", "--weights=weights.pt"]
    return lambda out: main(["extract", "photos", out, *model])


def test_a_stopped_extraction_goes_on_to_the_same_files(extract, tmp_path, monkeypatch):
    extract("whole")
    real, seen = Extractor.__call__, []

    def stopping(self, images, excess):
        seen.append(len(images))
        if len(seen) == 4:
            raise KeyboardInterrupt
        return real(self, images, excess)

    monkeypatch.setattr(Extractor, "__call__", stopping)
    with pytest.raises(KeyboardInterrupt), using_threads(1):  # which keeps the calls in order
        extract("stopped")
    stopped = len(seen)
    with pytest.raises(InputError, match="unfinished; run it again"):
        FeatureDataModule("stopped").train_dataloader()
    with open("stopped/train_features.npy", "ab") as file:
        file.write(b"half a row")
    extract("stopped")
    assert sorted(count for count in seen[stopped:] if count > 1) == [6, 8, 16, 16]
    for path in (tmp_path / "whole").glob("*.npy"):
        assert np.array_equal(np.load(path), np.load(tmp_path / "stopped" / path.name))
    assert np.load("whole/train_features.npy").shape == (72, 96)
    assert FeatureDataModule("whole").classes == CLASSES

    (tmp_path / "photos/train/apple/train00.png").unlink()
    with pytest.raises(SystemExit, match="begun with other images or settings"):
        extract("stopped")


def test_from_photos_through_features_to_predictions(extract, capsys):
    extract("features")
    options = ["--data.root=features", "--data.loader=torch", "--data.batch_size=12"]
    main(["fit", "--config=imagenet10k/dense", *options, "--model.lr=0.1"])
    capsys.readouterr()
    main(["predict", "runs/version_0/checkpoints/last.ckpt", "photos/val", "--top=1"])
    names = [line.split()[1] for line in capsys.readouterr().out.splitlines()]
    assert names == [name for name in CLASSES for _ in range(2)]
    photo(0, 99).save("photos/train/apple/new.png")
    main(["evaluate", "runs/version_0/checkpoints/last.ckpt", "photos/train", "--out=out"])
    assert "on 1 photos in photos/train, leaving out 72 " in capsys.readouterr().out


def test_alexnet_gives_fc7(monkeypatch):
    network = torchvision.models.alexnet().eval()
    monkeypatch.setattr(torchvision.models, "alexnet", lambda weights: network)
    fc7, outputs = network.classifier[4], []
    fc7.register_forward_hook(lambda _, __, out: outputs.append(out.relu()))
    extractor = Extractor("alexnet", None)
    assert (extractor.preprocessing.image_size, extractor.preprocessing.crop_size) == (256, 224)
    features = extractor(torch.randint(256, (1, 3, 256, 256), dtype=torch.uint8), torch.tensor([0]))
    assert features.shape == (1, 4096) and torch.equal(features, outputs[0].cpu())


def test_stored_features_keep_their_weights_whatever_the_default():
    new = Extractor("addressnet_20", None)
    assert Extractor.from_spec(new.spec()).source["model"] == "addressnet_20.paper_cifar100"
    old = Extractor.from_spec({**new.spec(), "model": "addressnet_20"})
    assert old.network.pretrained_cfg["tag"] == "short_cifar100"
