import math

import numpy as np
import pytest
import timm.data
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lit_shift._errors import InputError
from lit_shift.preprocessing.record import Preprocessing
from lit_shift.preprocessing.resize import INTERPOLATIONS, Resize

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]


@given(
    st.tuples(st.integers(2, 60), st.integers(2, 60)),
    st.integers(1, 20),
    st.integers(0, 9),
    st.sampled_from(sorted(INTERPOLATIONS)),
    st.sampled_from(["center", "squash"]),
)
def test_the_pixels_are_those_of_timms_transform(shape, crop_size, margin, method, mode):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
    record = Preprocessing(None, MEAN, STD, crop_size + margin, crop_size, method, mode)
    options = {"interpolation": method, "crop_pct": record.crop_pct(), "crop_mode": mode}
    expected = timm.data.create_transform(crop_size, mean=MEAN, std=STD, **options)(image)
    torch.testing.assert_close(record.inputs([image])[0], expected)


def test_timm_gets_every_image_size_back_from_crop_pct():
    for size in range(1, 300):
        for crop in range(1, size + 1, 7):
            assert math.floor(crop / Preprocessing(None, None, None, size, crop).crop_pct()) == size


def test_a_strip_is_not_scaled_whole():
    square, excess = Resize(256)(Image.new("RGB", (1_000_000, 1), "red"))
    assert square.flatten(1).unique(dim=1).tolist() == [[255], [0], [0]] and excess == 0


def test_a_record_survives_storage_and_refuses_an_unknown_rule():
    for record in (Preprocessing(), Preprocessing(["a"], MEAN, [2.0], takes_features=True)):
        assert Preprocessing.from_dict(record.to_dict()) == record
    with pytest.raises(InputError, match=r"interpolation must be one of .*bicubic"):
        Preprocessing(interpolation="cubic")
