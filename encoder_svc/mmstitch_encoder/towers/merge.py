"""Joins each square of neighbouring patches into one vector."""

import torch


def merge_squares(features: torch.Tensor, side: int) -> torch.Tensor:
    """(..., rows, columns, width) -> (..., squares in reading order, side * side * width)"""
    lines = features.unflatten(-3, (-1, side))
    squares = torch.unflatten(lines, -2, (-1, side)).transpose(-4, -3)
    return squares.flatten(-3).flatten(-3, -2)
