import os
import pickle
import shutil
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

from lit_shift._errors import InputError
from lit_shift.data import CIFAR100DataModule
from tests.samples import CLASSES, pixels_and_labels


def python_files(protocol=2):
    files = {"meta": {"fine_label_names": CLASSES}}
    for split in ("train", "test"):
        images, labels = pixels_and_labels(split)
        files[split] = {b"data": images.reshape(-1, 3072), b"fine_labels": labels.tolist()}
    return {name: pickle.dumps(value, protocol) for name, value in files.items()}


def python2_files():
    """As the official ones: Python 2 wrote the pixels as a `str`, the opcode T."""
    return {
        name: data.replace(b"\x80\x03", b"\x80\x02", 1).replace(
            b"\x89B" + np.uint32(size).tobytes(), b"\x89T" + np.uint32(size).tobytes()
        )
        for (name, data), size in zip(
            python_files(3).items(), (0, 24 * 3072, 7 * 3072), strict=True
        )
    }


def binary_files():
    files = {"fine_label_names.txt": "\r\n".join([*CLASSES, "", ""]).encode("utf-8-sig")}
    for split in ("train", "test"):
        images, labels = pixels_and_labels(split)
        records = np.column_stack([labels * 0 + 19, labels, images.reshape(-1, 3072)])
        files[f"{split}.bin"] = records.astype(np.uint8).tobytes()
    return files


def unpacked(parent, kind, files):
    folder = parent / f"cifar-100-{kind}"
    folder.mkdir()
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def packed(folder):
    path = folder.with_name(folder.name + ".tar.gz")
    with tarfile.open(path, "w:gz") as archive:
        archive.add(folder, folder.name)
    shutil.rmtree(folder)
    return path


def assert_reads_the_samples(root):
    data = CIFAR100DataModule(root)
    assert data.classes == CLASSES
    for split in ("train", "test"):
        images, labels = pixels_and_labels(split)
        found = data.split("train" if split == "train" else "val")
        assert torch.equal(found.images, torch.from_numpy(images))
        assert found.labels.tolist() == labels.tolist()


@pytest.mark.parametrize(
    ("kind", "files"),
    [("python", python_files), ("python", python2_files), ("binary", binary_files)],
)
def test_official_archives_packed_or_not(tmp_path, kind, files):
    folder = unpacked(tmp_path, kind, files())
    assert_reads_the_samples(folder)
    assert_reads_the_samples(tmp_path)
    assert_reads_the_samples(str(packed(folder)))
    assert_reads_the_samples(tmp_path)


def test_folders_as_people_keep_them(cifar_folders):
    apple = cifar_folders / "train" / "apple"
    (apple / "000.png").rename(apple / "000.JPEG")
    Image.open(apple / "001.png").convert("RGBA").save(apple / "001.png")
    exif = Image.Exif()
    exif[0x0112] = 3  # upside down
    Image.open(apple / "002.png").rotate(180).save(apple / "002.png", exif=exif)
    for junk in (
        ".DS_Store",
        "._003.png",
        "Thumbs.db",
        ".ipynb_checkpoints/003.png",
        "../.cache/a.png",
    ):
        (apple / junk).parent.mkdir(exist_ok=True)
        (apple / junk).write_text("junk")
    assert_reads_the_samples(cifar_folders)


@pytest.mark.parametrize("grey", [np.uint8(100), np.uint16(100 * 257)])
def test_grey_images_keep_their_level(cifar_folders, grey):
    Image.fromarray(np.full((32, 32), grey)).save(cifar_folders / "test/apple/000.png")
    assert CIFAR100DataModule(cifar_folders).split("val").images[0].unique().tolist() == [100]


def test_a_class_missing_from_the_test_split_keeps_the_labels(cifar_folders):
    shutil.rmtree(cifar_folders / "test/apple")
    assert CIFAR100DataModule(cifar_folders).split("val").labels.tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda test: os.truncate(test / "bear/003.png", 200), r"cannot read the image .*003\.png"),
        (lambda test: Image.new("RGB", (64, 32)).save(test / "bear/x.png"), r"x\.png is 64×32"),
        (
            lambda test: (test / "bear").rename(test / "dog"),
            "dog is a class that the training split does not",
        ),
        (lambda test: [p.unlink() for p in test.rglob("*.png")], "has no images"),
        (lambda test: shutil.rmtree(test), "has no test/"),
        (lambda test: shutil.rmtree(test.parent), "does not exist"),
    ],
)
def test_bad_folders_are_named(cifar_folders, spoil, message):
    spoil(cifar_folders / "test")
    with pytest.raises(InputError, match=message):
        CIFAR100DataModule(cifar_folders).val_dataloader()


def test_a_pickle_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = unpacked(tmp_path, "python", {**python_files(), "test": pickle.dumps(Trap())})
    with pytest.raises(InputError, match="mkdir, which is not CIFAR-100 data"):
        CIFAR100DataModule(folder).val_dataloader()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({**binary_files(), "test.bin": b"\0" * 3000}, "not whole records"),
        ({**binary_files(), "test.bin": b"\7" * 3074}, "labels outside 0 to 2"),
        ({**binary_files(), "test.bin": b""}, "0 images"),
        ({**python_files(), "test": pickle.dumps([1])}, "cannot read CIFAR-100"),
        ({"data_batch_1": b""}, "neither test and meta"),
    ],
)
def test_bad_archives_are_named(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        CIFAR100DataModule(packed(unpacked(tmp_path, "binary", files))).val_dataloader()


@pytest.mark.parametrize("spoil", [lambda b: b[: len(b) // 2], lambda b: b[:-8] + b"\0" * 8])
def test_a_damaged_download_is_refused(tmp_path, spoil):
    path = packed(unpacked(tmp_path, "binary", binary_files()))
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(InputError, match="cannot read CIFAR-100"):
        CIFAR100DataModule(path).val_dataloader()
