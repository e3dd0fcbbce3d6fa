"""Learned positions, stretched from the square that they were trained on to any grid of patches."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch.nn import functional

from mmstitch.types.layout import Grid
from mmstitch_encoder.towers.piece import Piece


class StretchedPositions:
    """A table of positions, interpolated in float32 with its outer edges on those of the grid."""

    def __init__(self, table: torch.Tensor, mode: Literal["bilinear", "bicubic"]) -> None:
        """`table` is (side * side, width), in reading order."""
        side = math.isqrt(len(table))
        # (1, width, side, side), with the channels last in memory
        self._planes = table.float().view(1, side, side, -1).permute(0, 3, 1, 2)
        self._mode = mode

    def over(self, grid: Grid) -> torch.Tensor:
        """-> (patches in reading order, width)"""
        planes = functional.interpolate(self._planes, grid, mode=self._mode, align_corners=False)
        positions: torch.Tensor = planes[0].flatten(1).T
        return positions

    def add_to(self, x: torch.Tensor, pieces: Sequence[Piece]) -> None:
        """Add each piece's positions to a packed batch of (patches, width), in place."""
        by_piece = torch.split(x, [piece.patches for piece in pieces])
        for piece, tokens in zip(pieces, by_piece, strict=True):
            tokens += self.over(piece.grid)
