"""Trained models made ready to run: here, at the least latency, or elsewhere."""

from lit_shift.inference.optimize import optimize_for_inference

__all__ = ["optimize_for_inference"]
