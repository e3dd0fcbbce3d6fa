"""LLaVA 1.5: one tile through CLIP or SigLIP, and a two-layer projector."""

from collections.abc import Sequence
from typing import cast

import torch

from mmstitch.models.families.llava import LlavaGeometry, LlavaProcessorConfig
from mmstitch.models.model import Model
from mmstitch.types.layout import Layout, Size
from mmstitch_encoder.picture import Picture
from mmstitch_encoder.towers.backbones.llava_tiles import TileEncoder
from mmstitch_encoder.towers.base import Tower
from mmstitch_encoder.towers.nn.patches import ClipPixelConfig, PixelConfig
from mmstitch_encoder.towers.piece import Piece
from mmstitch_encoder.weights import Weights


class LlavaTower(Tower):
    """LLaVA 1.5's tower and projector."""

    def __init__(self, model: Model, weights: Weights) -> None:
        checkpoint = model.checkpoint
        self._geometry = cast(LlavaGeometry, model.family.geometry)
        is_siglip = checkpoint.parse_image_config(LlavaProcessorConfig).kind == "Siglip"
        pixels = checkpoint.parse_image_config(PixelConfig if is_siglip else ClipPixelConfig)
        self._resample = pixels.resample
        red, green, blue = (int(mean * 255) for mean in pixels.image_mean)
        self._mean_colour = (red, green, blue)
        self._encoder = TileEncoder(model, weights, pixels)
        super().__init__(patch_size=self._encoder.patch_size, configs=self._encoder.configs)

    def split(self, picture: Picture, layout: Layout) -> list[Piece]:
        if self._geometry.squaring == "pad":
            long = max(picture.size)
            picture = picture.centre_on(Size(long, long), self._mean_colour)
        assert layout.first_resize
        resized = picture.resize(layout.first_resize, self._resample)
        tile = self._geometry.tile
        left = (resized.size.width - tile) // 2
        top = (resized.size.height - tile) // 2
        return [self.piece(resized.crop(left, top, left + tile, top + tile))]

    def encode(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        return self.unpack(self._encoder(pieces), pieces)


load = LlavaTower
