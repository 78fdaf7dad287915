"""Softmax, margins and several labels."""
