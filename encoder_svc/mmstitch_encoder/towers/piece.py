"""The unit of a tower's work."""

import hashlib
from dataclasses import dataclass, replace

import torch

from mmstitch.types.layout import Grid, Size


@dataclass(frozen=True, eq=False)
class Piece:
    """A tile or a whole image, resized for the tower. Its rows depend on these pixels alone."""

    pixels: torch.Tensor  # (height, width, 3) on the CPU, from 0 to 255; uint8 where that is exact
    grid: Grid  # of patches
    sha256: str | None = None  # of its pixels, where it may recur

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
        digest.update(pixels.data)
        return replace(self, sha256=digest.hexdigest())
