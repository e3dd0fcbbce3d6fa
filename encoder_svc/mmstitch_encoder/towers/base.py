"""What a family's tower module gives, through its `load(model, weights)`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from mmstitch.checkpoint import Config
from mmstitch.layout import Layout


@dataclass(frozen=True, eq=False)
class Piece:
    """A tile or a whole picture. Its rows depend on these pixels alone."""

    pixels: torch.Tensor  # (height, width, 3) on the CPU, from 0 to 255; uint8 where that is exact
    patches: int


class Tower(ABC):
    """`split` and `assemble` run on any thread; `encode` runs on one."""

    patch_size: int
    # Every setting that shapes the rows, beyond the geometry and the tensors: for the fingerprint.
    settings: Sequence[Config]

    @abstractmethod
    def split(self, picture: Image.Image, layout: Layout) -> list[Piece]:
        """Resize an upright RGB picture, and cut it up."""

    @abstractmethod
    def encode(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        """The (rows, width) of each piece, on the CPU. They come from any mix of images."""

    def assemble(self, layout: Layout, rows: Sequence[torch.Tensor]) -> torch.Tensor:
        """One image's embedding, from the rows of its pieces. By default, those in order."""
        return torch.cat(list(rows))

    def piece(self, pixels: Image.Image | torch.Tensor) -> Piece:
        if isinstance(pixels, Image.Image):
            pixels = torch.from_numpy(np.array(pixels))
        height, width, _ = pixels.shape
        return Piece(pixels, (height // self.patch_size) * (width // self.patch_size))

    def tiles(self, canvas: Image.Image, side: int) -> list[Piece]:
        """Square tiles, row by row."""
        return [
            self.piece(canvas.crop((left, top, left + side, top + side)))
            for top in range(0, canvas.height, side)
            for left in range(0, canvas.width, side)
        ]
