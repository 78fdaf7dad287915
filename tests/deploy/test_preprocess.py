"""The exported library prepares an image as `Predictor` does, through Pillow: bit for bit."""

import ctypes
import subprocess

import numpy as np
import PIL
import pytest
import torch
from PIL import Image

from lit_shift.preprocessing.record import Preprocessing
from lit_shift.preprocessing.resize import CROP_MODES, INTERPOLATIONS
from tests.support import ROOT

RGB = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
GREY = {"mean": [0.45], "std": [0.27]}

pytestmark = pytest.mark.skipif(
    int(PIL.__version__.split(".")[0]) < 13,
    reason="before 13, Pillow makes a tall image's two passes in the other order",
)


@pytest.fixture(scope="module")
def prepare(tmp_path_factory):
    library, shim = ROOT / "ops/deploy/library", tmp_path_factory.mktemp("shim") / "shim.so"
    sources = [ROOT / "tests/deploy/preprocess_shim.cpp"]
    sources += [library / "preprocess.cpp", ROOT / "ops/cpu/image/resize.cpp"]
    sources += [ROOT / "ops/cpu/isa.cpp", *(ROOT / "ops/cpu/micro").glob("*.cpp")]
    flags = ["-std=c++17", "-ffp-contract=off", "-shared", "-fPIC", f"-I{library}", f"-I{ROOT}/ops"]
    flags += ["-DLIT_SHIFT_ONLY_ISA=0", "-DLIT_SHIFT_INFERENCE_ONLY"]
    subprocess.run(["g++", *flags, *sources, "-o", shim], check=True)
    call = ctypes.CDLL(shim).prepare

    def prepare(record, pixels):
        mean, std = np.float32(record.mean), np.float32(record.std)
        out = np.empty(record.shape(), np.float32)
        image = (pixels.ctypes, pixels.shape[1], pixels.shape[0], pixels.strides[0])
        names = (record.interpolation.encode(), record.crop_mode.encode())
        sizes = (record.image_size, record.crop_size)
        call(*image, *sizes, *names, mean.ctypes, std.ctypes, len(mean), out.ctypes)
        return torch.from_numpy(out)

    return prepare


def levels_off(prepare, record, width, height):
    """Noise, half of it black or white so that sharp filters overshoot, in rows with a gap."""
    noise = np.random.default_rng([width, height]).integers(-128, 384, (height, width + 1, 3))
    pixels = noise.clip(0, 255).astype(np.uint8)[:, 1:]
    square, excess = record.resize().batch([Image.fromarray(pixels)])
    difference = prepare(record, pixels) - record.crop()(square, excess=excess)[0]
    return (difference.abs() * torch.tensor(record.std).view(-1, 1, 1) * 255).max().item()


@pytest.mark.parametrize("crop_mode", CROP_MODES)
@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
def test_any_size_gives_pillows_bytes(prepare, interpolation, crop_mode):
    random = np.random.default_rng(0)
    sizes = [(1, 1), (2, 1), (1, 3), (24, 24), (24, 37), (48, 72), (500, 333), (640, 20), (641, 20)]
    sizes += [(3, 96), (3, 97), (900, 1), (30, 36), (30, 37), (2, 700)]
    sizes += random.integers(1, 90, (40, 2)).tolist()
    for number, (width, height) in enumerate(sizes):
        image_size = 24 if number < 15 else int(random.integers(1, 50))
        crop_size = max(1, image_size - number % 7)
        shape = {"image_size": image_size, "crop_size": crop_size, "crop_mode": crop_mode}
        record = Preprocessing(
            **(RGB if number % 3 else GREY), **shape, interpolation=interpolation
        )
        assert levels_off(prepare, record, width, height) == 0, (width, height, record)
