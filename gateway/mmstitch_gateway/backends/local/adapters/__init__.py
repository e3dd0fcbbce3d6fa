"""A `load(model, dtype)` for each family that transformers' auto classes cannot load."""
