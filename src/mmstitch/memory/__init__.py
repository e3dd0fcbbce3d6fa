"""Large buffers without page faults: an arena of our own, and malloc's settings."""
