"""Arithmetic on grids of patches: their positions, windows, merging, and order across tiles."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from mmstitch.types.layout import Grid
from mmstitch_encoder.towers.base import Piece


def frequencies(theta: float, count: int) -> torch.Tensor:
    return torch.pow(theta, torch.arange(count) / count).reciprocal()


def rotary_angles(
    pieces: Sequence[Piece], for_rows: torch.Tensor, for_columns: torch.Tensor
) -> torch.Tensor:
    """-> (patches, angles): a patch's row times some frequencies, then its column times others."""
    places = torch.cat([torch.cartesian_prod(*map(torch.arange, p.grid)) for p in pieces])
    return torch.cat([places[:, :1] * for_rows, places[:, 1:] * for_columns], dim=1)


def window_order(pieces: Sequence[Piece], side: int) -> tuple[torch.Tensor, list[int]]:
    """An order of the patches that has each window's together, and the windows' lengths in it.

    Windows are `side` patches a side, but for those at the right and bottom edges. Within a piece,
    windows of one length are neighbours, and so share a call of the attention kernel.
    """
    orders, lengths, start = [], list[int](), 0
    for piece in pieces:
        rows, columns = (torch.arange(count) // side for count in piece.grid)
        window = (rows[:, None] * (columns[-1] + 1) + columns).flatten()
        sizes, by_size = window.bincount().sort(stable=True)
        orders.append(start + by_size.argsort()[window].argsort(stable=True))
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
    merged, width = [], features.shape[1]
    by_piece = torch.split(features, [piece.patches for piece in pieces])
    for piece, own in zip(pieces, by_piece, strict=True):
        rows, columns = piece.grid
        grid = own.view(rows, columns, width)
        if rows % side or columns % side:
            grid = functional.pad(grid, (0, 0, 0, -columns % side, 0, -rows % side))
        squares = grid.view(grid.shape[0] // side, side, -1, side, width)
        order = (0, 2, 4, 1, 3) if channel_first else (0, 2, 1, 3, 4)
        merged.append(squares.permute(order).reshape(-1, side * side * width))
    return torch.cat(merged)


def tile_map(tiles: Grid, side: int) -> torch.Tensor:
    """The index of each cell of a tiled canvas, when the tiles' rows lie end to end."""
    by_tile = torch.arange(tiles.area * side * side).view(tiles.rows, tiles.columns, side, side)
    return by_tile.transpose(1, 2).reshape(tiles.rows * side, tiles.columns * side)
