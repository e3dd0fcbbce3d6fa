"""The interface of a vision tower, and the assembly of an image's embedding from its pieces."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from mmstitch.errors import MmstitchError
from mmstitch.models.facts import DigestedConfig
from mmstitch.types.layout import Grid, Layout, RowRole, Rows
from mmstitch_encoder.picture import Picture
from mmstitch_encoder.towers.nn.patches import PixelConfig
from mmstitch_encoder.towers.piece import Piece
from mmstitch_encoder.transfers import to_host


class Tower(ABC):
    """A family's vision encoder with its projector. It keeps no state, so threads may share it.

    An image takes three steps: `split` into pieces, `encode` those, and `assemble` their rows.
    A video's pieces are made without the tower, and only `encode` sees them.
    """

    # For a family that takes video: the defaults of its video processor.
    video_pixel_config: ClassVar[type[PixelConfig]] = PixelConfig

    def __init__(
        self,
        *,
        patch_size: int,
        configs: Sequence[DigestedConfig],
        merge: int = 1,
        separators: Mapping[RowRole, torch.Tensor] | None = None,
    ) -> None:
        self.patch_size = patch_size
        # For the fingerprint: all that shapes the rows, beyond the geometry and the weights.
        self.configs = configs
        # A square of this many patches a side becomes one row.
        self.merge = merge
        # The learned rows that stand between the pieces' own, each as (1, width).
        self.separators = {role: row.view(1, -1).cpu() for role, row in (separators or {}).items()}

    @abstractmethod
    def split(self, picture: Picture, layout: Layout) -> list[Piece]:
        """Resize an upright RGB picture, and cut it up."""

    @abstractmethod
    def encode(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        """Each piece's (rows, width), on the CPU. The pieces may come from any mix of images."""

    def order(self, layout: Layout, row_count: int) -> torch.Tensor:
        """Which of the pieces' rows, laid end to end, each IMAGE position takes."""
        return torch.arange(row_count)

    def assemble(
        self, layout: Layout, rows: Sequence[torch.Tensor], out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """One image's embedding: one gather over its pieces' rows and the separators."""
        parts = [*rows, *self.separators.values()]
        index = self._gather_index(layout, row_count=sum(map(len, rows)))
        shape = (len(index), parts[0].shape[1])
        if out is not None and out.shape != shape:
            raise MmstitchError(f"the tower gave {shape} for {layout.size}, not {tuple(out.shape)}")
        is_in_order = np.array_equal(index, np.arange(sum(map(len, parts))))
        if is_in_order:
            return torch.cat(parts, out=out)
        return torch.index_select(torch.cat(parts), 0, torch.from_numpy(index), out=out)

    def _gather_index(self, layout: Layout, row_count: int) -> NDArray[np.int64]:
        """For each row of the embedding, its place among the pieces' rows and the separators."""
        place_of = {role: row_count + number for number, role in enumerate(self.separators)}
        place_of[RowRole.IMAGE] = -1  # filled in below
        runs = [part for part in layout.parts if isinstance(part, Rows)]
        places = np.array([place_of[run.role] for run in runs], np.int64)
        index = places.repeat([run.count for run in runs])
        index[index < 0] = self.order(layout, row_count).numpy()
        return index

    def row_count(self, piece: Piece) -> int:
        """How many rows `encode` gives for a piece."""
        lines = math.ceil(piece.grid.rows / self.merge)
        columns = math.ceil(piece.grid.columns / self.merge)
        return lines * columns

    def unpack(self, rows: torch.Tensor, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        """Copy a packed batch's rows off the device, and split them by piece."""
        row_counts = [self.row_count(piece) for piece in pieces]
        return list(torch.split(to_host(rows), row_counts))

    def piece(self, pixels: Picture | torch.Tensor) -> Piece:
        """One piece of all these pixels."""
        if isinstance(pixels, Picture):
            pixels = pixels.to_tensor()
        height, width, _ = pixels.shape
        return Piece(pixels, Grid(height // self.patch_size, width // self.patch_size))

    def tiles(self, canvas: Picture, side: int) -> list[Piece]:
        """Square tiles, row by row."""
        return [
            self.piece(canvas.crop(left, top, left + side, top + side))
            for top in range(0, canvas.size.height, side)
            for left in range(0, canvas.size.width, side)
        ]
