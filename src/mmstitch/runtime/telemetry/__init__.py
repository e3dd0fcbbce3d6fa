"""Metrics, traces and logs. None of them holds a key, a prompt or an image."""
