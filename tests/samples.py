"""A tiny model, and tiny made-up data sets in CIFAR-100's formats."""

import struct

import numpy as np
from PIL import Image, ImageCms

from lit_shift.preprocessing.resize import Resize

CLASSES = ["apple", "bear", "café"]
TINY = {"stages": [[12, 2, 1, 2, 2], [24, 1, 2, 2, 2]], "stem_width": 6}


def pixels_and_labels(split):
    """Each class is bright in its own channel. Labels are sorted, as class folders give them."""
    labels = np.repeat(np.arange(3), 8 if split == "train" else [3, 2, 2])
    images = np.random.default_rng(len(split)).integers(0, 128, (len(labels), 3, 32, 32), np.uint8)
    images[np.arange(len(labels)), labels] += 127
    return images, labels


def write_folders(root):
    for split in ("train", "test"):
        for number, (image, label) in enumerate(zip(*pixels_and_labels(split), strict=True)):
            folder = root / split / CLASSES[label]
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image.transpose(1, 2, 0)).save(folder / f"{number:03d}.png")
    return root


def photo(label, number=0, size=(40, 30)):
    """Smooth, as photos are, and bright in its class's channel."""
    coarse = np.random.default_rng([label, number]).integers(0, 100, (2, 2, 3), np.uint8)
    coarse[..., label] += 150
    return Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR)


def swapping_profile():
    """A colour profile under which stored blue is shown red, and red blue."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    red, blue = profile.index(b"rXYZ"), profile.index(b"bXYZ")
    profile[red : red + 4], profile[blue : blue + 4] = b"bXYZ", b"rXYZ"
    return bytes(profile)


def save_zero_is_white(values, path):
    Image.fromarray(values).save(path)
    tags = (struct.pack("<HHIH", 262, 3, 1, photometric) for photometric in (1, 0))
    path.write_bytes(path.read_bytes().replace(*tags))


def read_square(path, size):
    return Resize(size)(path)[0]


def write_photos(root, **counts):
    for split, count in (counts or {"train": 4, "val": 2}).items():
        for label, name in enumerate(CLASSES):
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                photo(label, number).save(root / split / name / f"{split}{label}{number}.png")
    return root


def write_features(root, dtype="f2", classes=5, rows=8):
    root.mkdir()
    random = np.random.default_rng(0)
    centres = random.normal(0, 20, (classes, 32))
    for split, count in (("train", rows), ("test", 3)):
        labels = np.arange(classes * count) % classes
        features = centres[labels] + random.normal(0, 5, (len(labels), 32))
        np.save(root / f"{split}_features.npy", features.astype(dtype))
        np.save(root / f"{split}_labels.npy", labels)
    return root
