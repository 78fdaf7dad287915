"""Tensors that stand for a linear layer's output and its gradient, and compute them when read."""
