"""Which photos are held out, and which of them are training photos too."""

import shutil

import numpy as np
import pytest

from lit_shift._errors import InputError
from lit_shift.data import FeatureDataModule, ImageFolderDataModule
from lit_shift.data.samples import split_mask
from lit_shift.storage.provenance import HeldOut, Provenance
from tests.samples import write_features


def make(root, count, classes=("oak", "pine")):
    """Nothing decodes them."""
    for name in classes:
        (root / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            (root / name / f"{number}.png").write_text(f"{name} {number}")
    return root


def texts(data, split):
    images = data.listing(split)
    return [images.path(index).read_text() for index in range(len(images.labels))]


def sides(root, **options):
    data = ImageFolderDataModule(root, **options)
    return {*texts(data, "train")}, {*texts(data, "val")}


def test_a_photos_side_follows_from_its_content(tmp_path):
    train, val = sides(make(tmp_path / "first", 100), val_fraction=0.25)
    assert len(train | val) == len(train) + len(val) == 200 and 35 < len(val) < 65
    root = make((tmp_path / "first").rename(tmp_path / "moved"), 110, ["ash", "oak", "pine"])
    shutil.copytree(root / "pine", root / "oak/copies")
    for path in (root / "pine").rename(root / "fir").glob("*.png"):
        path.rename(path.with_stem(f"IMG_{path.stem}"))
    now_train, now_val = sides(root, val_fraction=0.25)
    assert now_val & (train | val) == val and not now_train & now_val


@pytest.mark.parametrize("fraction", [1e-9, 1 - 1e-9])
def test_a_tiny_data_set_has_both_splits(tmp_path, fraction):
    train, val = sides(make(tmp_path / "two", 2), val_fraction=fraction)
    assert {text.split()[0] for text in train} == {"oak", "pine"} and val
    with pytest.raises(InputError, match="no class has two different photos"):
        sides(make(tmp_path / "one", 1))


def test_a_model_of_format_1_keeps_its_split_by_place(tmp_path):
    data = ImageFolderDataModule(make(tmp_path, 10), val_fraction=0.3)
    data.provenance = Provenance(is_complete=False, held_out=HeldOut("place", 1.0))
    every = np.array([path.read_text() for path in sorted(tmp_path.glob("*/*"))])
    labels = data.listing("train").labels.unique().repeat_interleave(10)
    assert texts(data, "val") == every[split_mask(labels, 0.3, "val").numpy()].tolist()


def test_a_sample_in_two_splits_is_named_before_training(tmp_path):
    make(tmp_path / "train", 2)
    shutil.copy(tmp_path / "train/pine/1.png", make(tmp_path / "val", 0) / "oak/x.png")
    (tmp_path / "val/oak/a.png").write_text("new")
    message = r"1 of the 2 samples of the val .*val/oak/x\.png is the same as .*train/pine/1\.png"
    with pytest.warns(UserWarning, match=message):
        ImageFolderDataModule(tmp_path, loader="torch").train_dataloader()
    root = write_features(tmp_path / "features")
    np.load(root / "test_features.npy", "r+")[3] = np.load(root / "train_features.npy")[7]
    with pytest.warns(UserWarning, match="row 3 of .*test_features.npy is the same as row 7 of"):
        FeatureDataModule(root, loader="torch").train_dataloader()


@pytest.mark.parametrize(
    ("names", "splits", "expected"),
    [
        ("test", None, True),
        ("TestSet", None, True),
        ("val test", None, False),
        ("", None, False),
        ("test", ["train", "test"], False),
    ],
)
def test_a_test_folder_that_validates_is_known_as_one(tmp_path, names, splits, expected):
    for name in ("train", *names.split()):
        make(tmp_path / name, 2)
    assert ImageFolderDataModule(tmp_path, splits=splits).validates_on_test is expected
