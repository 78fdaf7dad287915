"""LightningDataModules. Each is imported when it is named, so listing files loads no Lightning."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lit_shift.data.cifar100 import CIFAR100DataModule
    from lit_shift.data.features import FeatureDataModule
    from lit_shift.data.glyphs import GlyphDataModule
    from lit_shift.data.image_folder import ImageFolderDataModule

__all__ = ["CIFAR100DataModule", "FeatureDataModule", "GlyphDataModule", "ImageFolderDataModule"]
_MODULES = dict(zip(__all__, ("cifar100", "features", "glyphs", "image_folder"), strict=True))


def __getattr__(name: str) -> type:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # All of them, since LightningCLI finds a class by its bare name only once it is defined.
    modules = {key: importlib.import_module(f"{__name__}.{_MODULES[key]}") for key in __all__}
    globals().update({key: getattr(module, key) for key, module in modules.items()})
    return globals()[name]
