"""Resizing with exactly Pillow 13's values, on the CPU or on the tower's device."""
