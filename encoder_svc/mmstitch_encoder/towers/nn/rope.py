"""Rotary position embeddings (RoPE), over the rows and columns of a grid of patches."""

from collections.abc import Sequence

import torch

from mmstitch_encoder.towers.piece import Piece


def rope_frequencies(theta: float, count: int) -> torch.Tensor:
    return torch.pow(theta, torch.arange(count) / count).reciprocal()


def rope_angles(
    pieces: Sequence[Piece], for_rows: torch.Tensor, for_columns: torch.Tensor
) -> torch.Tensor:
    """-> (patches, angles): a patch's row times some frequencies, then its column times others."""
    by_piece = [
        torch.cartesian_prod(torch.arange(piece.grid.rows), torch.arange(piece.grid.columns))
        for piece in pieces
    ]
    rows, columns = torch.cat(by_piece).chunk(2, dim=1)  # each (patches, 1)
    return torch.cat([rows * for_rows, columns * for_columns], dim=1)


class Rope:
    """One batch's rotations. Angle t rotates components t and t + half of a head, in float32."""

    def __init__(self, angles: torch.Tensor) -> None:
        # (tokens, half) -> (tokens, 1, 1, 1 or 2, half), to broadcast over q and k, and the heads
        angles = angles[:, None, None, None]
        self._cos = angles.cos()
        self._signed_sin = torch.cat([-angles.sin(), angles.sin()], dim=3)

    def apply(self, qk: torch.Tensor) -> None:
        """Rotate (tokens, 2, heads, head width) in place, with three kernels."""
        halves = qk.unflatten(3, (2, -1))
        swapped = halves.flip(3)
        torch.addcmul(halves * self._cos, swapped, self._signed_sin, out=halves)
