"""The unit of a tower's work."""

import hashlib
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from mmstitch.types.layout import Grid, Size


class Normalization(NamedTuple):
    """How a pixel's value becomes the tower's input: (value / full_scale - mean) / std."""

    full_scale: float
    mean: tuple[float, float, float]
    std: tuple[float, float, float]


@dataclass(frozen=True, eq=False)
class Piece:
    """A tile, a whole image, or a video's frames, resized for the tower.

    Its rows depend on these fields alone.
    """

    # (height, width, 3) on the CPU, from 0 to 255; uint8 where that is exact.
    # Frames that the tower fuses lie side by side in the last axis: a pair has 6 channels.
    pixels: torch.Tensor
    grid: Grid  # of patches
    sha256: str | None = None  # of its pixels, where it may recur
    normalization: Normalization | None = None  # a video's; without one, the tower's for images

    @property
    def size(self) -> Size:
        return Size(self.pixels.shape[1], self.pixels.shape[0])

    @property
    def patches(self) -> int:
        return self.grid.area

    def hashed(self) -> "Piece":
        """A copy that has its `sha256`, which is its key in the tile cache."""
        pixels = self.pixels.contiguous().numpy()
        digest = hashlib.sha256(f"{self.size} {pixels.dtype}\n".encode())
        if self.normalization:
            digest.update(f"{pixels.shape[2]} {tuple(self.normalization)}\n".encode())
        digest.update(pixels.data)
        return replace(self, sha256=digest.hexdigest())
