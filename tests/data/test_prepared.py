"""`lit-shift prepare`, and the folders that it writes."""

import json
import os
import resource
import signal

import numpy as np
import pytest
import torch
from PIL import Image

from lit_shift._errors import InputError
from lit_shift.cli.main import main
from lit_shift.data import CIFAR100DataModule, FeatureDataModule, ImageFolderDataModule
from tests.samples import CLASSES, write_features, write_photos


def prepare(*args):
    main(["prepare", *map(str, args)])


def test_the_record_has_its_version_classes_and_sizes(cifar_folders, tmp_path, capsys):
    prepare("cifar100", cifar_folders, out := tmp_path / "out")
    printed = capsys.readouterr()
    assert "3 classes; 24 train, 7 val" in printed.out and "24/24" in printed.err
    sizes = {name: (out / f"{name}.beton").stat().st_size for name in ("train", "val")}
    assert json.loads((out / "lit_shift.json").read_text()) == {
        **{"format": 3, "colour": "srgb", "kind": "cifar100", "classes": CLASSES, "image_size": 32},
        "fingerprint": CIFAR100DataModule(cifar_folders).fingerprint(),
        "splits": {
            "train": {"samples": 24, "bytes": sizes["train"]},
            "val": {"samples": 7, "bytes": sizes["val"]},
        },
    }
    with pytest.raises(SystemExit, match="not an empty folder"):
        prepare("cifar100", cifar_folders, out)
    with pytest.raises(InputError, match="holds cifar100, and this recipe needs features"):
        FeatureDataModule(out).val_dataloader()
    with pytest.raises(InputError, match="the torch loader takes the original files"):
        CIFAR100DataModule(out, loader="torch").val_dataloader()
    os.truncate(out / "val.beton", sizes["val"] - 24_000)
    with pytest.raises(InputError, match=r"val\.beton has \d+ bytes and should have"):
        CIFAR100DataModule(out).val_dataloader()
    (out / "lit_shift.json").write_text('{"format": 4}')
    with pytest.raises(InputError, match="format 4; upgrade"):
        CIFAR100DataModule(out).val_dataloader()


def test_images_that_hang_ffcvs_writer_and_a_file_of_several_pages(tmp_path):
    root, greys = write_photos(tmp_path / "photos"), [0, 60, 120, 180, 240, 250]
    for path, grey, mode in zip(
        sorted(root.glob("val/*/*")), greys, ["L", "CMYK", "RGB"] * 2, strict=True
    ):
        Image.new("L", (1800, 1700), grey).convert(mode).save(path, "JPEG")
    prepare("images", root, tmp_path / "out", "--image-size=1024")
    data = ImageFolderDataModule(tmp_path / "out", crop_size=2, mean=[0] * 3, std=[1 / 255] * 3)
    ((images, labels),) = data.val_dataloader()
    assert images.flatten(1).round().tolist() == [[grey] * 12 for grey in greys]
    assert labels.tolist() == [0, 0, 1, 1, 2, 2]


def test_a_corrupt_image_stops_it_and_leaves_nothing(tmp_path):
    root = write_photos(tmp_path / "photos", train=100, val=1)  # enough for worker processes
    (root / "train/café/train299.png").write_text("not an image")
    with pytest.raises(SystemExit, match=r"cannot read the image .*train299\.png"):
        prepare("images", root, tmp_path / "out", "--image-size=8")
    assert not list(tmp_path.glob("*out*/"))
    with pytest.warns(UserWarning, match=r"skipped: .*train299\.png"):
        prepare("images", root, tmp_path / "out", "--image-size=8", "--skip-corrupt")
    assert ImageFolderDataModule(tmp_path / "out").facts["splits"]["train"]["samples"] == 299


def test_a_full_disk_leaves_nothing(cifar_folders, tmp_path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3 << 20, before[1]))
    try:
        with pytest.raises(SystemExit, match=r"cannot write .*out"):
            prepare("cifar100", cifar_folders, tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list(tmp_path.glob("*out*/"))


def test_what_a_killed_write_left_is_replaced(cifar_folders, tmp_path):
    (tmp_path / ".out.draft").mkdir()
    (tmp_path / ".out.draft/test.beton").touch()
    prepare("cifar100", cifar_folders, tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "out")) == [
        *("lit_shift.json", "train.beton", "train_ids.npy", "val.beton", "val_ids.npy")
    ]


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("test_features", np.full((15, 32), 1e300), "row 0 of .* not a finite float32"),
        ("test_features", np.zeros((15, 31)), "31 columns, and training has 32"),
        ("test_features", np.zeros((14, 32)), "14 rows, and there are 15 labels"),
        ("test_features", np.array([{}]), "cannot read the array"),
        ("test_labels", np.zeros(15), "expected integers"),
        ("test_labels", np.full(15, -1), "must be from 0 to"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_bad_features_are_named(tmp_path, name, array, message):
    np.save(write_features(tmp_path / "features") / f"{name}.npy", array)
    with pytest.raises(SystemExit, match=message):
        prepare("features", tmp_path / "features", tmp_path / "out")


def test_features_without_a_held_out_split_are_halved_by_class(tmp_path):
    root = write_features(tmp_path / "features")
    os.remove(root / "test_features.npy")
    train, val = (FeatureDataModule(root).split(name) for name in ("train", "val"))
    assert val.labels.bincount().tolist() == [4] * 5
    assert torch.cat([train.rows, val.rows]).sort().values.tolist() == list(range(40))


def test_a_sample_too_large_for_ffcv_is_refused_and_leaves_nothing(tmp_path):
    (root := tmp_path / "features").mkdir()
    np.save(root / "train_features.npy", np.ones((2, 2**20 + 1), np.float32))
    np.save(root / "train_labels.npy", np.zeros(2, np.int64))
    with pytest.raises(SystemExit, match="a sample has 4194308 bytes; the most is 4194304"):
        prepare("features", root, tmp_path / "out")
    assert not list(tmp_path.glob("*out*/"))
