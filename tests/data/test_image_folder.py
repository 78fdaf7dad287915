"""Folders of photos, as people really keep them."""

import os
import shutil
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from lit_shift._errors import InputError
from lit_shift.data import ImageFolderDataModule
from tests.samples import CLASSES, photo, read_square, write_photos


@pytest.fixture
def root(tmp_path):
    return write_photos(tmp_path / "photos")


def module(root, **options):
    return ImageFolderDataModule(root, image_size=16, crop_size=12, loader="torch", **options)


def rotated(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return image.rotate(90, expand=True), {"exif": exif, "quality": 100, "subsampling": 0}


@pytest.mark.parametrize(
    ("name", "grey", "stored"),
    [
        ("grey.jpg", True, lambda image: (image.convert("L"), {"quality": 100})),
        ("deep.png", True, lambda i: (Image.fromarray(np.uint16(i.convert("L")) * 257), {})),
        ("float.tif", True, lambda i: (Image.fromarray(np.float32(i.convert("L")) / 255), {})),
        ("cmyk.jpg", False, lambda image: (image.convert("CMYK"), {"quality": 100})),
        ("palette.gif", False, lambda image: (image.quantize(), {})),
        ("alpha.png", False, lambda image: (image.convert("RGBA"), {})),
        ("png.JPEG", False, lambda image: (image, {"format": "PNG"})),
        ("turned.JPG", False, rotated),
        ("huge.bmp", False, lambda image: (image.resize((2400, 1800)), {})),
    ],
)
def test_an_image_reads_as_it_is_shown(tmp_path, name, grey, stored):
    original = photo(0)
    image, options = stored(original)
    image.save(tmp_path / name, **options)
    (original.convert("L") if grey else original).convert("RGB").save(tmp_path / "clean.png")
    found, expected = (read_square(tmp_path / n, 16).float() for n in (name, "clean.png"))
    assert (found - expected).abs().max() <= 4


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_what_is_clear_is_white(tmp_path, mode):
    options = {"transparency": 0} if mode == "P" else {}
    Image.new(mode, (5, 5)).save(tmp_path / "clear.png", **options)
    assert read_square(tmp_path / "clear.png", 4).unique().tolist() == [255]


def test_junk_odd_names_and_a_missing_class_leave_the_labels_right(root):
    for junk in (".DS_Store", "apple/._1.png", ".ipynb_checkpoints/a.png", "bear/.hidden/a.png"):
        (root / "train" / junk).parent.mkdir(exist_ok=True)
        (root / "train" / junk).write_text("junk")
    (root / "train/bear/train10.png").rename(root / "train/bear/熊 1.PNG")
    (root / "val/café").rename(root / "val" / unicodedata.normalize("NFD", "café"))
    shutil.rmtree(root / "val/apple")
    data = module(root)
    assert data.classes == CLASSES
    for split, labels in (("train", [0] * 4 + [1] * 4 + [2] * 4), ("val", [1, 1, 2, 2])):
        samples = data.split(split)
        images = samples.read(torch.arange(len(labels))).float()
        assert samples.labels.tolist() == images.mean((2, 3)).argmax(1).tolist() == labels


@pytest.mark.parametrize("workers", [0, 1])
def test_a_corrupt_image_is_named_and_skipped_only_on_request(root, workers):
    os.truncate(root / "val/bear/val10.png", 100)
    with pytest.raises(InputError, match=r"^cannot read the image .*val10\.png"):
        list(module(root, num_workers=workers).val_dataloader())
    with pytest.warns(UserWarning, match=r"skipped: .*val10\.png"):
        assert module(root, skip_corrupt=True).split("val").labels.tolist() == [0, 0, 1, 2, 2]


def test_a_test_folder_is_used_only_if_it_has_labels(tmp_path):
    root = write_photos(tmp_path / "photos", train=2, val=1, test=3)
    assert len(module(root).test_dataloader().dataset) == 9
    shutil.rmtree(root / "test")
    (root / "test").mkdir()
    assert len(module(root).test_dataloader().dataset) == 3
