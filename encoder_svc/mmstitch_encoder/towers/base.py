"""What a family's tower module gives, through its `load(model, weights)`."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from mmstitch.errors import MmstitchError
from mmstitch.models.checkpoint import Config
from mmstitch.types.layout import Grid, Layout, RowRole, Rows, Size
from mmstitch_encoder.picture import Picture
from mmstitch_encoder.towers.transfers import to_host


@dataclass(frozen=True, eq=False)
class Piece:
    """A tile or a whole picture. Its rows depend on these pixels alone."""

    pixels: torch.Tensor  # (height, width, 3) on the CPU, from 0 to 255; uint8 where that is exact
    grid: Grid  # of patches
    sha256: str | None = None  # of its pixels, where it may recur

    @property
    def size(self) -> Size:
        return Size(self.pixels.shape[1], self.pixels.shape[0])

    def hashed(self) -> "Piece":
        pixels = self.pixels.contiguous().numpy()
        digest = hashlib.sha256(f"{self.size} {pixels.dtype}\n".encode())
        digest.update(pixels.data)
        return replace(self, sha256=digest.hexdigest())

    @property
    def patches(self) -> int:
        return self.grid.area


class Tower(ABC):
    """It keeps no state between calls, so any threads may share it.

    `settings` is all that shapes the rows beyond the geometry and the tensors, for the fingerprint.
    `separators` are the learned rows that stand between the pieces' own. A square of `merge`
    patches a side becomes one row.
    """

    def __init__(
        self,
        patch_size: int,
        settings: Sequence[Config],
        separators: Mapping[RowRole, torch.Tensor] | None = None,
        merge: int = 1,
    ) -> None:
        self.merge = merge
        self.patch_size = patch_size
        self.settings = settings
        self.separators = {role: row.view(1, -1).cpu() for role, row in (separators or {}).items()}

    @abstractmethod
    def split(self, picture: Picture, layout: Layout) -> list[Piece]:
        """Resize an upright RGB picture, and cut it up."""

    @abstractmethod
    def encode(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        """The (rows, width) of each piece, on the CPU. They come from any mix of images."""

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
        is_in_order = torch.equal(index, torch.arange(sum(map(len, parts))))
        if is_in_order:
            return torch.cat(parts, out=out)
        return torch.index_select(torch.cat(parts), 0, index, out=out)

    def _gather_index(self, layout: Layout, row_count: int) -> torch.Tensor:
        """For each row of the embedding, its place among the pieces' rows and the separators."""
        place_of = {role: row_count + number for number, role in enumerate(self.separators)}
        place_of[RowRole.IMAGE] = -1  # filled in below
        runs = [part for part in layout.parts if isinstance(part, Rows)]
        places = torch.tensor([place_of[run.role] for run in runs])
        index = places.repeat_interleave(torch.tensor([run.count for run in runs]))
        index[index < 0] = self.order(layout, row_count)
        return index

    def row_count(self, piece: Piece) -> int:
        return -(-piece.grid.rows // self.merge) * -(-piece.grid.columns // self.merge)

    def unpack(self, rows: torch.Tensor, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        """A batch's rows as `encode` returns them: off the device in one copy, and by piece."""
        return list(torch.split(to_host(rows), list(map(self.row_count, pieces))))

    def piece(self, pixels: Picture | torch.Tensor) -> Piece:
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
