"""LLaVA-NeXT and Granite Vision 3: one or more feature layers of each tile, over any backbone."""

from collections.abc import Sequence
from typing import cast

import torch

from mmstitch.models.families.llava_next import LlavaNextGeometry
from mmstitch.models.model import Model
from mmstitch.types.layout import Layout, RowRole, Size
from mmstitch_encoder.picture import Picture
from mmstitch_encoder.towers.backbones.llava_tiles import TileEncoder
from mmstitch_encoder.towers.base import Tower
from mmstitch_encoder.towers.nn.grids import tile_map
from mmstitch_encoder.towers.nn.patches import ClipPixelConfig
from mmstitch_encoder.towers.piece import Piece
from mmstitch_encoder.weights import Weights

_BLACK = 0


class LlavaNextTower(Tower):
    """The tower, projector and newline row of LLaVA-NeXT and Granite Vision 3."""

    def __init__(self, model: Model, weights: Weights) -> None:
        self._geometry = cast(LlavaNextGeometry, model.family.geometry)
        pixels = model.checkpoint.parse_image_config(ClipPixelConfig)
        self._resample = pixels.resample
        self._encoder = TileEncoder(model, weights, pixels)
        root = weights.under("model.") if weights.has("model.image_newline") else weights
        newline = root.take("image_newline", model.family.embedding_width)
        super().__init__(
            patch_size=self._encoder.patch_size,
            configs=self._encoder.configs,
            separators={RowRole.NEWLINE: newline},
        )

    def split(self, picture: Picture, layout: Layout) -> list[Piece]:
        tile = self._geometry.tile
        whole = self.piece(picture.resize(Size(tile, tile), self._resample))
        content = picture.resize(layout.content, self._resample)
        canvas = content.centre_on(layout.canvas, _BLACK)
        return [whole, *self.tiles(canvas, tile)]

    def encode(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        return self.unpack(self._encoder(pieces), pieces)

    def order(self, layout: Layout, row_count: int) -> torch.Tensor:
        """The whole view's rows, then the canvas's line by line, without those of its padding."""
        side = self._geometry.side
        cells = layout.grids["cells"]
        canvas = tile_map(layout.grids["tiles"], side) + side**2
        top = (canvas.shape[0] - cells.rows) // 2
        left = (canvas.shape[1] - cells.columns) // 2
        unpadded = canvas[top : top + cells.rows, left : left + cells.columns]
        return torch.cat([torch.arange(side**2), unpadded.flatten()])


load = LlavaNextTower
