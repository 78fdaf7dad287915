"""Trained models made ready to run: here, at the least latency, or elsewhere."""

from lit_shift.inference.optimize import optimize_for_inference
from lit_shift.inference.predictor import Predictor

__all__ = ["Predictor", "optimize_for_inference"]
