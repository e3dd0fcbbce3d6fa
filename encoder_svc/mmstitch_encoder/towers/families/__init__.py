"""Each family's tower. A module's `load(model, weights)` gives its `Tower`."""
