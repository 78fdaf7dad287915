"""Which folders are splits, which are classes, and which photos are held out."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from lit_shift._errors import InputError
from lit_shift.data import CIFAR100DataModule, ImageFolderDataModule
from lit_shift.preprocessing.record import Preprocessing

TREES = ["oak", "pine"]


def make(root, spec, count=3):
    """Each word is a folder of images, and `a/*` is `a/oak` and `a/pine`. Nothing reads them."""
    for folder in {word.replace("*", tree) for word in spec.split() for tree in TREES}:
        (root / folder).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            (root / folder / f"{number}.png").touch()
    return root


def module(root, **options):
    return ImageFolderDataModule(root, loader="torch", **options)


def names(data, split):
    images = data.listing(split)
    return [images.path(i).relative_to(data.root).as_posix() for i in range(len(images.labels))]


@pytest.mark.filterwarnings("ignore:left out")
@pytest.mark.parametrize(
    ("spec", "splits"),
    [
        ("training_set/* test_set/*", "training_set test_set"),
        ("TrainData/* val2017/oak Testing/*", "TrainData val2017 Testing"),
        (
            "seg_train/seg_train/* seg_test/seg_test/* seg_pred",
            "seg_train/seg_train seg_test/seg_test",
        ),
        ("lernen/* test/*", "lernen test"),
        ("train/* train_old/* valid/* validation/* extra/*", "train valid"),
        ("train/* val/* test/images", "train val"),
        ("train/* test samples", "train"),
    ],
)
def test_folders_with_the_same_classes_are_splits(tmp_path, spec, splits):
    data = module(make(tmp_path, spec))
    assert list(data.split_folders.values()) == [tmp_path / name for name in splits.split()]
    assert data.classes == TREES


@pytest.mark.parametrize(
    "spec",
    [
        "bus car train",
        "bus Train Train/older",
        "bus car test train",
        "freight_train passenger_train",
        "cat/images dog/images",
        "cat cat/* dog dog/*",
        "cat/tabby cat/manx dog/pug dog/husky",
    ],
)
def test_other_folders_are_classes(tmp_path, spec):
    assert module(make(tmp_path, spec)).classes == sorted({w.split("/")[0] for w in spec.split()})


@pytest.mark.parametrize(
    "spec",
    ["a/* b/*", "bus car train/*", "bus/* car/* train/*", "train test", "all/*", "all/* test"],
)
def test_two_readings_are_both_named_and_the_option_settles_it(tmp_path, spec):
    with pytest.raises(InputError, match="could be classes or splits"):
        module(make(tmp_path, spec)).inspect()
    assert module(tmp_path, splits=[]).classes == sorted(p.name for p in tmp_path.iterdir())


def test_a_folder_that_is_not_named_for_validation_does_not_validate(tmp_path):
    with pytest.raises(InputError, match=r'splits as \["train", "augmented"\]; .* as \["train"\]'):
        module(make(tmp_path, "train/* augmented/*")).inspect()


def test_splits_can_be_named(tmp_path):
    make(tmp_path, "train_a/* train_b/*")
    with pytest.raises(InputError, match=r"train_a and .*train_b could each be the training split"):
        module(tmp_path).inspect()
    assert names(module(tmp_path, splits=["train_b", "train_a"]), "val")[0] == "train_a/oak/0.png"
    with pytest.raises(InputError, match="splits names c, and"):
        module(tmp_path, splits=["c"]).inspect()


def test_stray_folders_are_named_and_left_out_unless_a_checkpoint_counts_them(tmp_path):
    make(tmp_path, "* runs/version_0/checkpoints version_1/checkpoints oak/@eaDir")
    (tmp_path / "New folder").mkdir()
    data = module(tmp_path)
    with pytest.warns(UserWarning, match="left out.*New folder.*runs.*version_1"):
        assert data.classes == TREES
    assert data.split("train").labels.unique().tolist() == [0, 1]
    data.follow(Preprocessing(["ash", *TREES]), is_trained=True)
    assert data.classes == TREES
    data.follow(Preprocessing(stored := ["New folder", *TREES, "runs"]), is_trained=True)
    assert data.classes == stored and data.split("train").labels.unique().tolist() == [1, 2]
    assert len(names(data, "train") + names(data, "val")) == 6


@pytest.mark.parametrize("kind", [module, CIFAR100DataModule])
def test_a_class_with_images_in_any_split_keeps_its_number(tmp_path, kind):
    make(tmp_path, "train/* test/* test/ash")
    for empty in ("train/ash", "train/box", "test/New folder"):
        (tmp_path / empty).mkdir()
    with pytest.warns(UserWarning, match="left out.*box.*New folder"):
        assert kind(tmp_path).classes == ["ash", *TREES]


def test_linked_folders_are_followed_each_once(tmp_path):
    make(tmp_path, "data/train/* data/train/oak/z data/val/* archive/oak", count=1)
    links = {"older": "archive/oak", "twice": "archive/oak", "alias": "data/train/oak/z"}
    links |= {"up": "data/train", "top": ".", "self": "data/train/oak", "notes.txt": "absent"}
    for name, target in links.items():
        (tmp_path / "data/train/oak" / name).symlink_to(tmp_path / target)
    found = names(module(tmp_path / "data"), "train")
    assert found == [f"train/{f}/0.png" for f in ("oak", "oak/z", "oak/older", "pine")]
    (tmp_path / "data/val/ash").symlink_to(tmp_path / "unmounted")
    with pytest.raises(InputError, match=r"ash leads nowhere.*restore .*unmounted"):
        module(tmp_path / "data").listing("val")


@pytest.mark.parametrize(
    ("target", "message"), [("train/pine", "could be oak or pine"), ("val/oak", "in two splits")]
)
def test_a_link_to_another_class_or_split_is_refused(tmp_path, target, message):
    (make(tmp_path, "train/* val/*") / "train/oak/more").symlink_to(tmp_path / target)
    with pytest.raises(InputError, match=message):
        module(tmp_path).listing("train")


def test_a_photos_side_follows_from_its_own_name(tmp_path, monkeypatch):
    data = module(make(tmp_path / "first", "*", 100), val_fraction=0.25)
    train, val = ({*names(data, split)} for split in ("train", "val"))
    assert len(train | val) == len(train) + len(val) == 200 and 35 < len(val) < 65
    make(root := data.root.rename(tmp_path / "moved"), "* ash", 110)
    (root / min(train)).unlink()
    monkeypatch.chdir(root)
    assert {*names(module(Path(), val_fraction=0.25), "val")} & (train | val) == val


@pytest.mark.parametrize("fraction", [1e-9, 1 - 1e-9])
def test_a_tiny_data_set_has_both_splits(tmp_path, fraction):
    data = module(make(tmp_path, "*", 2), val_fraction=fraction)
    assert data.split("train").labels.unique().tolist() == [0, 1] and names(data, "val")
    shutil.rmtree(tmp_path)
    with pytest.raises(InputError, match="no class has two samples"):
        module(make(tmp_path, "*", 1)).split("val")


@pytest.mark.parametrize(
    ("spec", "saved", "message"),
    [("*", None, "another rule"), ("*", 0.2, "0.2"), ("*", 0.1, ""), ("train/* val/*", None, "")],
)
def test_a_checkpoint_from_another_split_warns(tmp_path, recwarn, spec, saved, message):
    data = module(make(tmp_path, spec))
    if saved:
        data.load_state_dict(module(tmp_path, val_fraction=saved).state_dict())
    loop = SimpleNamespace(epoch_progress=SimpleNamespace(current=None))
    devices = {"world_size": 1, "global_rank": 0, "num_devices": 1}
    state = SimpleNamespace(fn="validate")
    data.trainer = SimpleNamespace(ckpt_path="last.ckpt", fit_loop=loop, state=state, **devices)
    data.val_dataloader()
    found = [str(w.message) for w in recwarn if "split has changed" in str(w.message)]
    assert [message in text for text in found] == [True] * bool(message)
