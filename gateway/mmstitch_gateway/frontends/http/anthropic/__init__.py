"""Anthropic's Messages API: its requests as chat requests, and the core's events as its JSON."""
