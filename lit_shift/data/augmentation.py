"""torchvision's random-resized crop and augmentation policies, driven by each sample's draw."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch.overrides import TorchFunctionMode
from torchvision.transforms import InterpolationMode, v2

from lit_shift._errors import InputError
from lit_shift.preprocessing.record import Preprocessing
from lit_shift.preprocessing.transforms import Crop

Policy = Literal["rand_augment", "trivial_augment", "auto_augment_imagenet", "auto_augment_cifar10"]
POLICIES: dict[str, Callable[..., Any]] = {
    "rand_augment": v2.RandAugment,
    "trivial_augment": v2.TrivialAugmentWide,
    "auto_augment_imagenet": partial(v2.AutoAugment, v2.AutoAugmentPolicy.IMAGENET),
    "auto_augment_cifar10": partial(v2.AutoAugment, v2.AutoAugmentPolicy.CIFAR10),
}


class _OwnStream(TorchFunctionMode):
    """Gives this thread's torch calls a generator, for which torchvision has no argument.

    The global one belongs to the model, which runs meanwhile. So does the default type, which
    Lightning's `bf16-true` changes during a step.
    """

    RANDOM = (torch.rand, torch.randint, torch.Tensor.uniform_)
    FLOAT = (torch.rand, torch.empty, torch.linspace, torch.arange)

    def __init__(self) -> None:
        super().__init__()
        self.generator = torch.Generator()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own: dict[str, Any] = {"generator": self.generator} if func in self.RANDOM else {}
        if func in self.FLOAT:
            own["dtype"] = torch.float32
        return func(*args, **{**own, **(kwargs or {})})


class Augmentation:
    """Runs torchvision's transforms on each image of a batch, seeded by its draw."""

    def __init__(self, transforms: Sequence[Callable[[Image.Image], Image.Image]]) -> None:
        self.transform = v2.Compose(transforms)

    def __call__(self, images: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """From and to uint8, [count, side, side, 3]."""
        results = []
        with _OwnStream() as stream:
            for pixels, draw in zip(images, draws.tolist(), strict=True):
                stream.generator.manual_seed(draw)
                results.append(np.asarray(self.transform(Image.fromarray(pixels))))
        return np.stack(results)


def checked_scale(crop_scale: Sequence[float] | None) -> list[float] | None:
    if crop_scale is None:
        return None
    if np.shape(crop_scale) != (2,) or not 0 < crop_scale[0] <= crop_scale[1] <= 1:
        raise InputError(
            "crop_scale must be the least and the greatest share of the area, above 0 and at most "
            f"1, such as [0.08, 1]; got {crop_scale}"
        )
    return list(map(float, crop_scale))


def checked_policy(policy: Policy | None) -> Policy | None:
    if policy not in (None, *POLICIES):
        raise InputError(f"augment_policy must be one of {', '.join(POLICIES)}; got {policy!r}")
    return policy


def training_crop(
    record: Preprocessing,
    padding: int,
    flip: bool,
    crop_scale: Sequence[float] | None,
    policy: Policy | None,
) -> Crop:
    """The record's crop, with what training does before it. A resized crop needs no padding."""
    transforms = []
    if crop_scale:
        method = InterpolationMode(record.interpolation)
        transforms.append(v2.RandomResizedCrop(record.crop_size, crop_scale, interpolation=method))
    if policy:
        transforms.append(POLICIES[policy](interpolation=InterpolationMode.BILINEAR))
    crop = record.crop(0 if crop_scale else padding, flip)
    return crop._replace(augment=Augmentation(transforms)) if transforms else crop
