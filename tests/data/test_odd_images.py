"""Odd EXIF data, colour profiles, deep pixels, HEIC and very large photos."""

import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageOps

from lit_shift._errors import InputError
from lit_shift.data import ImageFolderDataModule
from lit_shift.preprocessing import images, strips
from lit_shift.preprocessing.images import read_exact
from lit_shift.preprocessing.record import Preprocessing
from lit_shift.preprocessing.resize import CROP_MODES, INTERPOLATIONS, Resize
from tests.samples import photo, read_square, save_zero_is_white, swapping_profile

RAMP = np.tile(np.linspace(0, 1, 16), (16, 1))


def exif(orientation, *others):
    entries = [struct.pack("<HHII", 0x112, 3, 1, orientation), *others]
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + b"".join(entries) + bytes(4)


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(width, height, bits, rows):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_every_orientation_is_pillows(tmp_path, suffix):
    for orientation in range(10):
        photo(0, size=(8, 8)).save(path := tmp_path / f"a.{suffix}", exif=exif(orientation))
        with Image.open(path) as image:
            expected = np.asarray(ImageOps.exif_transpose(image))
        assert np.array_equal(read_exact(path, 8).permute(1, 2, 0), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    ("data", "orientation"),
    [
        (exif(6, struct.pack("<HHI4s", 0x11A, 2, 3, b"72")), 6),  # text for a number
        (exif(8, struct.pack("<HHII", 0x8769, 4, 1, 2**31)), 8),  # an offset beyond the end
        (exif(3, struct.pack("<HHII", 0x131, 2, 99, 999)), 3),
        (b"Exif\0\0nonsense", 1),
        (exif(6)[:12], 1),
    ],
    ids=range(5),
)
def test_malformed_exif_data_does_not_matter(tmp_path, suffix, data, orientation):
    photo(0).save(odd := tmp_path / f"odd.{suffix}", exif=data)
    photo(0).save(sound := tmp_path / f"sound.{suffix}", exif=exif(orientation))
    assert torch.equal(read_square(odd, 16), read_square(sound, 16))


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        *(("u2", 0, 2**bits - 1) for bits in (4, 8, 10, 12, 14, 16)),
        *(("i4", low, high) for low, high in [(0, 255), (0, 100_000), (-1000, 3000)]),
        *(("f4", low, high) for low, high in [(0, 1), (0, 255), (-1, 1), (0, 1.5), (0, 1e-3)]),
        (">u2", 0, 4095),
    ],
)
def test_a_deep_ramp_is_a_ramp(tmp_path, dtype, low, high):
    Image.fromarray((low + RAMP * (high - low)).astype(dtype)).save(tmp_path / "a.tif")
    assert np.abs(read_exact(tmp_path / "a.tif", 16).numpy() - RAMP * 255).max() <= 1.01


@pytest.mark.parametrize("factor", [256, 257])
def test_a_dark_image_widened_to_16_bits_stays_dark(tmp_path, factor):
    levels = (RAMP * 30).round().astype("u2")
    Image.fromarray(levels * factor).save(tmp_path / "a.png")
    assert np.array_equal(read_exact(tmp_path / "a.png", 16)[0], levels)


@pytest.mark.parametrize(("dtype", "white"), [("u2", 65535), ("u2", 4095), ("f4", 1)])
def test_zero_may_be_white(tmp_path, dtype, white):
    save_zero_is_white(((1 - RAMP) * white).astype(dtype), tmp_path / "a.tif")
    assert np.abs(read_exact(tmp_path / "a.tif", 16).numpy() - RAMP * 255).max() <= 1.01


def test_a_data_set_has_one_white_point_which_no_hot_pixel_moves(tmp_path):
    plain = (RAMP * 4000).astype("u2")
    (hot := plain.copy())[3, 3] = 65535
    deep = {"dim.png": plain // 8, "hot.png": hot, "plain.png": plain}
    deep["shares.tif"] = (plain / 4095).astype("f4")
    for split in ("train", "val"):
        (tmp_path / split / "oak").mkdir(parents=True)
        for name, values in deep.items():
            Image.fromarray(values).save(tmp_path / split / "oak" / name)
    data = ImageFolderDataModule(tmp_path, image_size=16, crop_size=16)
    record = Preprocessing.from_dict(data.description())
    assert record.grey_range == [0, 4095]
    levels = data.split("val").read(torch.arange(4))[:, 0]
    assert levels.amax((1, 2)).tolist() == [31, 255, 249, 249]
    assert (levels[1] != levels[2]).sum() == 1
    assert (
        read_square(Image.fromarray(hot), 16) != read_square(Image.fromarray(plain), 16)
    ).sum() == 3
    with pytest.raises(InputError, match=r"from 0 to 64000, and the model takes 0 .* 4095 for"):
        record.resize()(Image.fromarray(plain * 16))


@pytest.mark.parametrize(
    ("mode", "suffix"), [("RGB", "jpg"), ("RGB", "tif"), ("RGBA", "png"), ("P", "png")]
)
def test_a_colour_profile_is_obeyed(tmp_path, mode, suffix):
    path = tmp_path / f"a.{suffix}"
    Image.new("RGB", (4, 4), "blue").convert(mode).save(path, icc_profile=swapping_profile())
    for colour, expected in (("srgb", [255, 0, 0]), ("stored", [0, 0, 255])):
        assert Resize(1, colour=colour)(path)[0].flatten().tolist() == pytest.approx(
            expected, abs=2
        )


@pytest.mark.parametrize(("mode", "profile"), [("L", swapping_profile()), ("RGB", b"x")], ids="ab")
def test_a_profile_that_cannot_apply_is_ignored(tmp_path, mode, profile):
    photo(0).convert(mode).save(tmp_path / "a.png", icc_profile=profile)
    assert torch.equal(read_square(tmp_path / "a.png", 8), read_square(photo(0).convert(mode), 8))


def test_a_raw_tiff_that_lies_sideways_is_not_scrambled(tmp_path):
    (grey := photo(0).convert("L")).save(tmp_path / "a.tif", exif=exif(8))
    assert torch.equal(
        read_square(tmp_path / "a.tif", 8), read_square(grey.rotate(90, expand=True), 8)
    )


@pytest.mark.parametrize("shape", [(61, 90), (120, 45)])
@pytest.mark.parametrize("crop_mode", CROP_MODES)
def test_a_large_image_is_read_in_strips_to_the_same_bytes(monkeypatch, crop_mode, shape):
    def noting(self, core, real=Image.Image._new):
        copies.append(core.size[0] * core.size[1])
        return real(self, core)

    pixels = np.random.default_rng(0).integers(0, 256, (*shape, 4), np.uint8)
    for orientation, method in zip(range(1, 9), [*INTERPOLATIONS] * 2, strict=False):
        for values in (pixels, pixels[..., :3], pixels[..., 0].astype("u2") * 15):
            image, resize, copies = Image.fromarray(values), Resize(7, method, crop_mode), []
            image.info.update(exif=exif(orientation), icc_profile=swapping_profile())
            whole = resize(image)
            with monkeypatch.context() as patch:
                patch.setattr(strips, "STRIP_PIXELS", 900)
                patch.setattr(Image.Image, "_new", noting)
                square, excess = resize(image)
            assert torch.equal(square, whole[0]) and excess == whole[1]
            assert max(copies) <= 900 or shape == (120, 45)


@pytest.mark.parametrize(("value", "message"), [(np.nan, "not finite"), (-5, "black or white")])
def test_deep_pixels_without_a_reading_are_named(tmp_path, value, message):
    Image.fromarray(np.full((4, 4), value, "f4")).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match=rf"a\.tif: .*{message}"):
        read_square(tmp_path / "a.tif", 4)


def test_deep_colour_is_read_unless_pillow_drops_its_content(tmp_path):
    (path := tmp_path / "a.png").write_bytes(png(1, 1, 16, struct.pack(">B3H", 0, 65535, 0, 256)))
    assert read_exact(path, 1).flatten().tolist() == [255, 0, 1]
    path.write_bytes(png(1, 1, 16, struct.pack(">B3H", 0, 4095, 0, 256)))
    with pytest.raises(InputError, match=r"a\.png: it is either black, or colour of 12 bits"):
        read_exact(path, 1)


def test_our_limit_on_size_replaces_pillows_only_while_reading(tmp_path, monkeypatch, recwarn):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    photo(0).save(tmp_path / "a.tif")
    read_square(tmp_path / "a.tif", 16)
    assert Image.MAX_IMAGE_PIXELS == 100 and not recwarn
    for side in (23_000, 40_000):
        (tmp_path / "a.png").write_bytes(png(side, side, 8, b""))
        with pytest.raises(InputError, match="more than 500,000,000 pixels"):
            read_square(tmp_path / "a.png", 16)


def test_heic_is_read(tmp_path):
    pillow_heif.from_pillow(photo(0)).save(tmp_path / "a.HEIC", quality=95)
    photo(0).save(tmp_path / "a.png")
    found, expected = (read_square(tmp_path / name, 16).float() for name in ("a.HEIC", "a.png"))
    assert (found - expected).abs().mean() < 3


def test_heic_without_its_plugin_gives_the_command(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "_reads_heif", lambda: False)
    (tmp_path / "a.heic").write_bytes(bytes(32))
    with pytest.raises(InputError, match="pip install pillow-heif"):
        read_square(tmp_path / "a.heic", 16)
