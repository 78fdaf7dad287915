"""Outdated copies for FFCV are removed, unless they are in use."""

import os
import pickle

import pytest

from lit_shift.data import ImageFolderDataModule, ffcv_import
from tests.samples import photo, write_photos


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
    photo(0).save(root / "apple/new.png")
    kept = [foreign.name, copy_of(root).name]
    assert {*os.listdir(foreign.parent)} == {*kept, *(f".{name}.use" for name in kept)}


def test_a_copy_stays_while_it_is_used(root):
    first = ImageFolderDataModule(root)
    old, sent = first.ffcv_folder, pickle.loads(pickle.dumps(first))
    del first
    photo(0).save(root / "apple/new.png")
    assert copy_of(root) != old and old.exists()
    del sent
    assert copy_of(root).exists() and not old.exists()
