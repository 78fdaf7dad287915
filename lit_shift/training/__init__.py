"""LightningModules, schedules and callbacks."""

from lit_shift.training.classifier import Classifier
from lit_shift.training.wta_callback import WTAHashCallback

__all__ = ["Classifier", "WTAHashCallback"]
