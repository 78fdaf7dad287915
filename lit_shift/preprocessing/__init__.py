"""The one way from a file to a model's input, which the loaders and `Predictor` share."""
