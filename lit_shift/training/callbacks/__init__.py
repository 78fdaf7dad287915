"""What a `Classifier` adds to its trainer. `defaults.py` has the list."""
