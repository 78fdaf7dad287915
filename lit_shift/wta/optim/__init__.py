"""The optimizers that update only the rows of a head that a batch chose."""
