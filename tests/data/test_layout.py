"""Which folders are splits, and which are classes."""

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
            (root / folder / f"{number}.png").write_text(f"{folder} {number}", "utf-8")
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
