"""The tools that serve a trained model: prediction, evaluation and export."""

from lit_shift.inference.predictor import Predictor

__all__ = ["Predictor"]
