"""What a case is given, and what it returns."""

import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms

from benchmarks.common.runtimes import Side
from benchmarks.inference.deploy import HERE, run

CLASSES = 5


class Race(NamedTuple):
    """With a `tolerance`, the alternatives' results must be that near to ours, relatively."""

    work: str
    ours: Side
    alternatives: Mapping[str, Side]
    tolerance: float | None = 1e-4
    limits: Mapping[str, Side] = {}  # parts of the work, which nothing can undercut


class Inputs(NamedTuple):
    """Files are made once in `work`, for all cases."""

    work: Path
    scale: float

    def count(self, usual: int) -> int:
        return max(round(usual * self.scale), 1)

    def new_path(self, name: str = "out") -> Path:
        return Path(tempfile.mkdtemp(dir=self.work), name)

    def photos(self, count: int, size: tuple[int, int] = (213, 160)) -> tuple[Path, list[Path]]:
        """Class folders of smooth JPEGs with grain.

        Large ones have a colour profile, and half of them are stored sideways, as a phone's are.
        """
        root = self.work / f"photos_{count}_{size[0]}"
        is_large = size[0] > 1000
        srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
        for number in range(0 if root.exists() else count):
            (folder := root / f"class_{number % CLASSES}").mkdir(parents=True, exist_ok=True)
            random, exif = np.random.default_rng(number), Image.Exif()
            smooth = Image.fromarray(random.integers(0, 240, (9, 12, 3), np.uint8)).resize(size)
            pixels = np.asarray(smooth) + random.integers(0, 12, (*size[::-1], 1), np.uint8)
            exif[ExifTags.Base.Orientation] = 6 if number % 2 and is_large else 1
            marks = {"exif": exif, "icc_profile": srgb if is_large else None}
            Image.fromarray(pixels).save(folder / f"{number:05}.jpg", quality=90, **marks)
        return root, sorted(root.glob("*/*.jpg"))

    def checkpoint(self) -> Path:
        """Of `finetune/addressnet`, after one epoch on other photos than any case's."""
        path = self.work / "runs/version_0/checkpoints/last.ckpt"
        if not path.exists():
            options = [f"--data.root={self.photos(80, (160, 120))[0]}", "--data.loader=torch"]
            options += [f"--trainer.default_root_dir={self.work}/runs", "--trainer.max_epochs=1"]
            run(sys.executable, "-m", "lit_shift", "fit", "-c", "finetune/addressnet", *options)
        return path


class Command:
    """Python in a new process. `env` makes further variables for each call."""

    def __init__(self, inputs: Inputs, *args: Any, env: Callable[[], dict] = dict) -> None:
        self.spawn, self.args, self.env, self.megabytes = inputs.work / "spawn", args, env, 0.0
        if not self.spawn.exists():
            run("g++", "-O2", HERE / "spawn.cpp", "-o", self.spawn)

    def __call__(self) -> None:
        printed = run(self.spawn, sys.executable, *self.args, **self.env())
        self.megabytes = int(printed.split()[-1]) / 1000


# A case returns None at a scale that has no meaning for it.
Case = Callable[[Inputs], Race | None]
CASES: dict[str, Case] = {}


def case(function: Case) -> Case:
    CASES[function.__name__] = function
    return function
