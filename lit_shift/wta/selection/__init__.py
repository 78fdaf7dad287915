"""Which classes a training step computes."""
