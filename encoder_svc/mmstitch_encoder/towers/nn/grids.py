"""Arithmetic on grids of patches: their windows, their merging, and their order across tiles."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from mmstitch.types.layout import Grid
from mmstitch_encoder.towers.piece import Piece


def window_order(pieces: Sequence[Piece], side: int) -> tuple[torch.Tensor, list[int]]:
    """An order of the patches that has each window's together, and the windows' lengths in it.

    Windows are `side` patches a side, but for those at the right and bottom edges. Within a piece,
    windows of one length are neighbours, and so share a call of the attention kernel.
    """
    orders = []
    lengths: list[int] = []
    start = 0
    for piece in pieces:
        window_row = torch.arange(piece.grid.rows) // side
        window_column = torch.arange(piece.grid.columns) // side
        windows_across = window_column[-1] + 1
        window_of_patch = (window_row[:, None] * windows_across + window_column).flatten()
        sizes, windows_by_size = window_of_patch.bincount().sort(stable=True)
        rank_of_window = windows_by_size.argsort()
        orders.append(start + rank_of_window[window_of_patch].argsort(stable=True))
        lengths += sizes.tolist()
        start += piece.patches
    return torch.cat(orders), lengths


def merge_squares(
    features: torch.Tensor, pieces: Sequence[Piece], side: int, *, channel_first: bool
) -> torch.Tensor:
    """(patches, width) -> (squares in reading order, side * side * width)

    A square's vector is its patches end to end or, if `channel_first`, each channel's values end
    to end. Squares that overhang a piece's right or bottom edge are filled with zeros.
    """
    merged = []
    width = features.shape[1]
    by_piece = torch.split(features, [piece.patches for piece in pieces])
    for piece, own in zip(pieces, by_piece, strict=True):
        rows, columns = piece.grid
        grid = own.view(rows, columns, width)
        if rows % side or columns % side:
            grid = functional.pad(grid, (0, 0, 0, -columns % side, 0, -rows % side))
        # (squares down, side, squares across, side, width)
        squares = grid.view(grid.shape[0] // side, side, -1, side, width)
        order = (0, 2, 4, 1, 3) if channel_first else (0, 2, 1, 3, 4)
        merged.append(squares.permute(order).reshape(-1, side * side * width))
    return torch.cat(merged)


def tile_map(tiles: Grid, side: int) -> torch.Tensor:
    """The index of each cell of a tiled canvas, when the tiles' rows lie end to end."""
    by_tile = torch.arange(tiles.area * side * side).view(tiles.rows, tiles.columns, side, side)
    return by_tile.transpose(1, 2).reshape(tiles.rows * side, tiles.columns * side)
