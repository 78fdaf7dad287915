"""Reads checkpoints and rebuilds their models, without Lightning."""
