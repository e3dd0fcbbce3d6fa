"""Conversions between our types and the protos, and nothing else."""
