"""LightningDataModules."""

from lit_shift.data.cifar100 import CIFAR100DataModule
from lit_shift.data.features import FeatureDataModule
from lit_shift.data.glyphs import GlyphDataModule
from lit_shift.data.image_folder import ImageFolderDataModule

__all__ = ["CIFAR100DataModule", "FeatureDataModule", "GlyphDataModule", "ImageFolderDataModule"]
