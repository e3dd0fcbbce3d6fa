"""The process's memory: its size, an arena for large buffers, and malloc's settings."""
