"""The record of what a model's input and output mean. It is decided once, and stored with it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

import timm.data
from torch import Tensor, nn

from lit_shift._errors import InputError
from lit_shift.models.timm_compat import input_config
from lit_shift.preprocessing.choices import IMAGE_KEYS
from lit_shift.preprocessing.images import COLOURS, ImageSource
from lit_shift.preprocessing.resize import CROP_MODES, INTERPOLATIONS, Resize
from lit_shift.preprocessing.transforms import Crop, Standardise

CHOICES = {"interpolation": (*INTERPOLATIONS,), "crop_mode": CROP_MODES, "colour": COLOURS}


@dataclass(frozen=True)
class Preprocessing:
    """None is a value that is not known, as after training on a user's own loader.

    Attributes:
        classes: The name of each output.
        mean: Of each channel on a scale from 0 to 1, or of each feature. It is subtracted before
            the model.
        std: Of each channel, or one for all features. It divides.
        image_size: The side of the square that `Resize` makes.
        crop_size: The side of its central crop, which the model takes.
        interpolation: Pillow's name, in lower case.
        crop_mode: See `Resize`.
        takes_features: Whether the input is rows of features, and not images.
        extractor: The arguments of the `Extractor` that made those, if one did.
        input_shape: Of one sample from a user's own loader.
        colour: `srgb` shows an image as a viewer does, by its colour profile and by whether zero is
            white. `stored`, like None, takes its values as they are.
        grey_range: The values of black and white in grey images of more than 8 bits. Without
            them, each such image is scaled by its own values.
        multilabel: Whether a sample may have several classes. Each then has its own probability,
            the sigmoid of its logit.
    """

    classes: list[str] | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    image_size: int | None = None
    crop_size: int | None = None
    interpolation: str | None = None
    crop_mode: str | None = None
    takes_features: bool = False
    extractor: dict[str, Any] | None = None
    input_shape: list[int] | None = None
    colour: str | None = None
    grey_range: list[float] | None = None
    multilabel: bool | None = None

    def __post_init__(self) -> None:
        for key, known in CHOICES.items():
            if (value := getattr(self, key)) not in (None, *known):
                raise InputError(f"{key} must be one of {', '.join(known)}; got {value!r}")

    @classmethod
    def from_dict(cls, stored: dict[str, Any], version: int | None = None) -> "Preprocessing":
        """`version` is the format of the file that held it. Format 1 had one way to resize.

        Formats 1 and 2 name no `colour`, and ignored profiles.
        """
        values = {f.name: stored[f.name] for f in fields(cls) if stored.get(f.name) is not None}
        for key in ("mean", "std"):
            if isinstance(values.get(key), int | float):
                values[key] = [values[key]]
        if "image_size" in values:
            values.setdefault("colour", "stored")
        record = cls(**{**values, "takes_features": "extractor" in stored})
        if version == 1 and not record.takes_features:
            return replace(record, interpolation="bilinear", crop_mode="square")
        return record

    def to_dict(self) -> dict[str, Any]:
        """The key `extractor`, even if None, marks features."""
        always = {"classes", "mean", "std", *(["extractor"] if self.takes_features else [])}
        values = {k: v for k, v in vars(self).items() if k != "takes_features"}
        return {key: value for key, value in values.items() if value is not None or key in always}

    @classmethod
    def of_timm_model(cls, model: nn.Module) -> "Preprocessing":
        """What the model's configuration says. Our crops are square, and have no border."""
        # torchvision's models have none, and take its usual for ImageNet.
        usual = {} if hasattr(model, "pretrained_cfg") else {"interpolation": "bilinear"}
        config, own = timm.data.resolve_data_config(usual, model=model), input_config(model)
        size = min((own if own["fixed_input_size"] else config)["input_size"][1:])
        channels = own["input_size"][0]
        mean, std = (
            list(values) if len(values) == channels else [sum(values) / len(values)] * channels
            for values in (config["mean"], config["std"])
        )
        return cls(
            mean=mean,
            std=std,
            image_size=math.floor(size / min(config["crop_pct"], 1)),
            crop_size=size,
            interpolation=config["interpolation"],
            crop_mode="squash" if config["crop_mode"] == "squash" else "center",
        )

    @classmethod
    def needed_by(cls, model: nn.Module) -> "Preprocessing":
        """What even an untrained model fixes: perhaps its size, and one channel for three."""
        config = input_config(model)
        keys = ["image_size", "crop_size"] if config["fixed_input_size"] else []
        keys += ["mean", "std"] if config["input_size"][0] == 1 else []
        return cls(**{key: getattr(cls.of_timm_model(model), key) for key in keys})

    def gaps(self) -> list[str]:
        """What is not known, of all that it takes to prepare an image."""
        return [] if self.takes_features else [k for k in IMAGE_KEYS if not getattr(self, k)]

    def departures_from(self, trained: "Preprocessing") -> str:
        """Names each value that both records have, and in which they differ."""
        keys = (*IMAGE_KEYS, "colour", "grey_range")
        pairs = {key: (getattr(self, key), getattr(trained, key)) for key in keys}
        known = {key: pair for key, pair in pairs.items() if all(pair) and pair[0] != pair[1]}
        return ", ".join(f"{key} {own} for {then}" for key, (own, then) in known.items())

    def shape(self) -> list[int] | None:
        """Of one sample, as the model takes it."""
        if self.mean and self.takes_features:
            return [len(self.mean)]
        if self.crop_size and not self.input_shape:
            return [len(self.mean or "RGB"), self.crop_size, self.crop_size]
        return self.input_shape

    def resize(self) -> Resize:
        assert self.image_size and self.interpolation and self.crop_mode
        colour = self.colour or "stored"
        return Resize(self.image_size, self.interpolation, self.crop_mode, colour, self.grey_range)

    def crop(self, padding: int = 0, flip: bool = False) -> Crop:
        """`padding` and `flip` are for training."""
        assert self.crop_size and self.mean and self.std
        rounds = self.crop_mode != "square"
        return Crop(self.crop_size, padding, flip, self.mean, self.std, rounds)

    def inputs(self, images: Iterable[ImageSource]) -> Tensor:
        """The batch that validation makes of these images."""
        squares, excess = self.resize().batch(images)
        return self.crop()(squares, excess=excess)

    def standardise(self) -> Standardise:
        return Standardise(self.mean or [0.0], self.std or [1.0])

    def crop_pct(self) -> float:
        """The value from which timm, which divides and rounds down, gets `image_size` back."""
        assert self.image_size and self.crop_size
        share = self.crop_size / self.image_size
        return share if self.crop_size / share >= self.image_size else math.nextafter(share, 0)
