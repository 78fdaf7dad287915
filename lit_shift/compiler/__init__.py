"""Compiles a trained network into one native call."""

from lit_shift.compiler.optimize import optimize_for_inference

__all__ = ["optimize_for_inference"]
