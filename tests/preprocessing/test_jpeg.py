"""The kernel scales a JPEG to the bytes that Pillow gives."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms

from lit_shift._errors import InputError
from lit_shift.native import backend, loaders
from lit_shift.preprocessing.resize import CROP_MODES, INTERPOLATIONS, Resize
from tests.samples import swapping_profile
from tests.support import profiled_ops, using_backend

pytestmark = pytest.mark.cpu_kernels
SIDES = st.integers(1, 150) | st.sampled_from([16, 17, 700])
OP = "lit_shift_kernels::resize_image"


def save(path, width=40, height=30, orientation=1, **options):
    """Half of the noise is black or white, so that sharp filters overshoot."""
    noise = np.random.default_rng([width, height]).integers(-128, 384, (height, width, 3))
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    Image.fromarray(noise.clip(0, 255).astype("u1")).save(path, exif=exif, **options)
    return path


@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
@given(
    SIDES, SIDES, st.integers(0, 9), st.integers(1, 70), st.sampled_from(CROP_MODES), st.booleans()
)
def test_it_equals_pillow(tmp_path, interpolation, width, height, orientation, size, mode, exact):
    path = save(tmp_path / "a.jpg", width, height, orientation, progressive=width % 2)
    square, excess = (resize := Resize(size, interpolation, mode))(path, exact)
    with using_backend("reference"):
        expected = resize(path, exact)
    assert torch.equal(square, expected[0]) and excess == expected[1]


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_colour_profile_is_applied_to_the_square(tmp_path, orientation):
    path = save(tmp_path / "a.jpg", orientation=orientation, icc_profile=swapping_profile())
    with profiled_ops() as ran:
        stored = Resize(9, colour="stored")(path)[0].permute(1, 2, 0)
    assert OP in ran
    (profile := tmp_path / "a.icc").write_bytes(swapping_profile())
    srgb = ImageCms.createProfile("sRGB")
    expected = ImageCms.profileToProfile(Image.fromarray(stored.numpy()), str(profile), srgb)
    for source in (path, Image.open(path)):
        assert np.array_equal(Resize(9)(source)[0].permute(1, 2, 0), expected)


def test_a_file_that_ends_before_its_pixels_is_refused(tmp_path):
    backend.kernels()
    whole = (path := save(tmp_path / "a.jpg")).read_bytes()
    path.write_bytes(whole[: whole.index(b"\xff\xda")])
    with pytest.raises(InputError, match="cannot read the image"):
        Resize(9)(path)


def test_no_photo_has_the_kernels_compiled(tmp_path, monkeypatch):
    path = save(tmp_path / "a.jpg")
    expected = Resize(9)(path)[0]
    monkeypatch.setenv("LIT_SHIFT_CACHE", str(tmp_path / "empty"))
    monkeypatch.setitem(backend.LOADERS, "cpu", loaders.CpuLoader())
    assert torch.equal(Resize(9)(path)[0], expected) and not (tmp_path / "empty").exists()


@pytest.mark.parametrize("error", [PermissionError, RuntimeError])
def test_a_photo_is_read_without_a_cache(tmp_path, monkeypatch, error):
    monkeypatch.setattr(loaders.build, "cache_root", Mock(side_effect=error))
    monkeypatch.setitem(backend.LOADERS, "cpu", loaders.CpuLoader())
    assert Resize(9)(save(tmp_path / "a.jpg"))[0].shape == (3, 9, 9)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"filter": "cubic"}, "no filter"),
        ({"box": (0, 0, 5, 4)}, "box must lie"),
        ({"box": (0, float("nan"), 4, 4)}, "box must lie"),
        ({"corner": (1, 0)}, "out must lie"),
        ({"size": (2,)}, "box needs 4"),
    ],
)
def test_the_kernel_checks_its_operands(wrong, message):
    given = {"filter": "box", "box": (0, 0, 4, 4), "size": (2, 2), "corner": (0, 0)} | wrong
    pixels, out = torch.zeros(4, 4, 4).byte(), torch.zeros(2, 2, 3).byte()
    with pytest.raises(RuntimeError, match=message):
        backend.kernels().resize_image(pixels, 1, **given, out=out)
