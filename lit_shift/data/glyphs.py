"""The demo's data: characters drawn in the fonts that matplotlib ships."""

import importlib.util
import string
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from lit_shift._errors import InputError
from lit_shift.data.module import RecipeDataModule
from lit_shift.data.samples import Split
from lit_shift.data.small_images import SIDE, small_preprocessing
from lit_shift.preprocessing.record import Preprocessing
from lit_shift.preprocessing.transforms import Crop

CHARACTERS = string.digits + string.ascii_uppercase
TRAINING_FONTS = (
    *(
        f"DejaVu{kind}{style}"
        for kind in ("Sans", "SansMono")
        for style in ("", "-Bold", "-Oblique")
    ),
    *("DejaVuSerif", "DejaVuSerif-Bold", "DejaVuSerif-Italic", "DejaVuSerif-BoldItalic"),
    *("cmr10", "cmb10", "cmtt10"),
)
HELD_OUT_FONTS = ("STIXGeneral", "STIXGeneralBol", "STIXGeneralItalic", "cmss10")


def _font_folder() -> Path:
    spec = importlib.util.find_spec("matplotlib")
    if spec is None or spec.origin is None:
        raise InputError("the demo data needs matplotlib's fonts: pip install matplotlib")
    return Path(spec.origin).parent / "mpl-data" / "fonts" / "ttf"


def _outline(font: ImageFont.FreeTypeFont, character: str) -> Image.Image:
    image = Image.new("L", (SIDE, SIDE))
    left, top, right, bottom = font.getbbox(character)
    corner = ((SIDE - left - right) / 2, (SIDE - top - bottom) / 2)
    ImageDraw.Draw(image).text(corner, character, fill=255, font=font)
    return image


def render(font_names: tuple[str, ...], count: int, seed: int) -> Split:
    """Each image has a random font, size, tilt, pair of colours and noise."""
    random, folder = np.random.default_rng(seed), _font_folder()
    fonts = [
        ImageFont.truetype(folder / f"{n}.ttf", size) for n in font_names for size in (22, 26, 30)
    ]
    outlines = [[_outline(font, character) for font in fonts] for character in CHARACTERS]
    labels = np.arange(count) % len(CHARACTERS)
    images = np.empty((count, 3, SIDE, SIDE), np.uint8)
    for image, label in zip(images, labels, strict=True):
        outline = outlines[label][random.integers(len(fonts))]
        ink = np.asarray(outline.rotate(random.uniform(-12, 12), Image.Resampling.BILINEAR)) / 255
        dark, light = random.uniform(0, 110, (3, 1, 1)), random.uniform(145, 255, (3, 1, 1))
        paper, pen = (dark, light) if random.random() < 0.5 else (light, dark)
        image[:] = (paper + ink * (pen - paper) + random.normal(0, 8, image.shape)).clip(0, 255)
    return Split(torch.from_numpy(images), torch.from_numpy(labels), list(CHARACTERS))


class GlyphDataModule(RecipeDataModule):
    """Rendered characters, which need no download.

    There are 36 classes, 0 to 9 and A to Z, at 32×32. The held-out split is in other typefaces.

    Args:
        train_size: Training images.
        held_out_size: Images for validation and test.
        batch_size: The total over all devices.

    Raises:
        ValueError: A size is below 1.
    """

    kind, stored_options = "glyphs", ("train_size", "held_out_size", "batch_size")
    mean, std = (0.5, 0.5, 0.5), (0.3, 0.3, 0.3)

    def __init__(
        self, train_size: int = 14400, held_out_size: int = 1800, batch_size: int = 64
    ) -> None:
        super().__init__(None, batch_size, num_workers=0, loader="torch")
        if min(train_size, held_out_size) < 1:
            raise InputError(
                f"train_size ({train_size}) and held_out_size ({held_out_size}) must be at least 1"
            )
        self.train_size, self.held_out_size = train_size, held_out_size

    def inspect(self) -> dict[str, Any]:
        return {"classes": list(CHARACTERS), "splits": ["train", "val"]}

    def preprocessing(self) -> Preprocessing:
        return small_preprocessing(self.followed, self.mean, self.std)

    def transform(self) -> Crop:
        return self.preprocessing().crop(padding=2)

    def contents(self) -> Iterable[np.ndarray]:
        return [np.array([[self.train_size, self.held_out_size]])]

    def load(self, split: str) -> Split:
        if split == "train":
            return render(TRAINING_FONTS, self.train_size, seed=0)
        return render(HELD_OUT_FONTS, self.held_out_size, seed=1)
