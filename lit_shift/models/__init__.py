"""Layers, blocks, and one file per timm family. Importing a family registers its models."""

from lit_shift.models import addressnet, linear, mobilenet, shiftresnet
from lit_shift.models.layers import ShiftConv2d

__all__ = ["ShiftConv2d", "addressnet", "linear", "mobilenet", "shiftresnet"]
