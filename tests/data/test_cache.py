"""Changed files are noticed. Outdated copies for FFCV are removed, unless they are in use."""

import os
import pickle
import time

import numpy as np
import pytest

from lit_shift.data import FeatureDataModule, ImageFolderDataModule, ffcv_import, file_index
from tests.samples import photo, write_features, write_photos


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_SHIFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(ffcv_import, "obstacle", lambda: None)
    monkeypatch.setattr(ImageFolderDataModule, "prepare", lambda _, f: f.mkdir(exist_ok=True))
    return write_photos(tmp_path / "photos") / "train"


def copy_of(root, **options):
    return ImageFolderDataModule(root, **options).ffcv_folder


def test_only_this_data_sets_outdated_copies_go(root):
    foreign, outdated = copy_of(root.with_name("val")), [copy_of(root)]
    outdated.append(copy_of(root, image_size=300, val_fraction=0.5))
    assert all(folder.exists() for folder in outdated)
    photo(0, 9).save(root / "apple/new.png")
    kept = [foreign.name, copy_of(root).name]
    assert {*os.listdir(foreign.parent)} == {*kept, *(f".{name}.use" for name in kept)}


def test_a_copy_stays_while_it_is_used(root):
    first = ImageFolderDataModule(root)
    old, sent = first.ffcv_folder, pickle.loads(pickle.dumps(first))
    del first
    photo(0, 9).save(root / "apple/new.png")
    assert copy_of(root) != old and old.exists()
    del sent
    assert copy_of(root).exists() and not old.exists()


@pytest.mark.parametrize("settled", [0, file_index.SETTLED_NS])
def test_a_file_of_the_same_size_and_time_is_told_apart(root, monkeypatch, settled):
    monkeypatch.setattr(file_index, "SETTLED_NS", settled)
    features = write_features(root.parent / "features")
    for kind, path in (
        (ImageFolderDataModule, root / "apple/train00.png"),
        (FeatureDataModule, features / "train_features.npy"),
    ):
        source = features if kind is FeatureDataModule else root
        before, stat = kind(source).digest(), path.stat()
        assert kind(source).digest() == before
        time.sleep(0.02)  # a tick of the file system's clock
        np.memmap(path)[-1] ^= 1
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
        assert kind(source).digest() != before


def test_a_second_run_reads_only_the_files_that_have_changed(root, monkeypatch):
    monkeypatch.setattr(file_index, "SETTLED_NS", 0)
    first, read, real = ImageFolderDataModule(root).fingerprint(), [], file_index._entry
    monkeypatch.setattr(file_index, "_entry", lambda path: read.append(path) or real(path))
    assert ImageFolderDataModule(root).fingerprint() == first and not read
    (root / "apple/train00.png").rename(new := root / "apple/z.png")
    assert ImageFolderDataModule(root).fingerprint() == first and read == [bytes(new)]
