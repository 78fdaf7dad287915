"""timm's configurations for the two input sizes."""

from pathlib import Path

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from lit_shift._statistics import CIFAR100_MEAN, CIFAR100_STD

_COMMON = {"first_conv": "stem.conv", "classifier": "head.fc", "interpolation": "bilinear"}
CIFAR100 = {
    **_COMMON,
    **{"num_classes": 100, "input_size": (3, 32, 32), "pool_size": (8, 8), "crop_pct": 1.0},
    **{"mean": CIFAR100_MEAN, "std": CIFAR100_STD},
}
IMAGENET = {
    **_COMMON,
    **{"num_classes": 1000, "input_size": (3, 224, 224), "pool_size": (7, 7), "crop_pct": 0.875},
    **{"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD},
}


def bundled_weights(tag: str) -> dict[str, str]:
    """The entry with which timm loads these weights from inside the package."""
    return {"file": str(Path(__file__).with_name("weights") / f"{tag}.safetensors")}
