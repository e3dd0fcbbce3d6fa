"""Requests and results, as plain data. It imports nothing of ours but the errors."""
