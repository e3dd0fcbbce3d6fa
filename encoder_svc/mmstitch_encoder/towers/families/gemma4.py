"""Gemma 4: its own backbone over the whole image, the mean of each cell, and one projection."""

from collections.abc import Sequence
from typing import cast

import torch
from torch.nn import functional

from mmstitch.models.families.gemma4 import Gemma4Geometry
from mmstitch.models.model import Model
from mmstitch.types.layout import Layout
from mmstitch_encoder.picture import Picture
from mmstitch_encoder.towers.backbones.base import require_plain_rope
from mmstitch_encoder.towers.backbones.gemma4 import Gemma4, Gemma4PixelConfig, Gemma4VisionConfig
from mmstitch_encoder.towers.base import Tower
from mmstitch_encoder.towers.nn.grids import merge_squares
from mmstitch_encoder.towers.nn.linear import Linear
from mmstitch_encoder.towers.piece import Piece
from mmstitch_encoder.weights import Weights


class _Gemma4VideoPixelConfig(Gemma4PixelConfig):
    do_normalize: bool = True


class Gemma4Tower(Tower):
    """Gemma 4's tower and projector."""

    video_pixel_config = _Gemma4VideoPixelConfig

    def __init__(self, model: Model, weights: Weights) -> None:
        require_plain_rope(model.checkpoint)
        geometry = cast(Gemma4Geometry, model.family.geometry)
        config = model.checkpoint.parse(Gemma4VisionConfig, "vision_config")
        pixels = model.checkpoint.parse_image_config(Gemma4PixelConfig)
        super().__init__(
            patch_size=config.patch_size, configs=(config, pixels), merge=geometry.merge
        )
        self._resample = pixels.resample
        self._eps = config.rms_norm_eps
        width = config.hidden_size

        tower = weights.under("model.vision_tower.", "vision_tower.")
        self._backbone = Gemma4(tower, config, pixels)
        self._shift_and_scale = None
        if config.standardize:
            self._shift_and_scale = (tower.take("std_bias", width), tower.take("std_scale", width))
        self._projection = Linear.load(
            weights.under("model.embed_vision.", "embed_vision."),
            "embedding_projection",
            inputs=width,
            outputs=model.family.embedding_width,
            bias=False,
        )

    def split(self, picture: Picture, layout: Layout) -> list[Piece]:
        return [self.piece(picture.resize(layout.canvas, self._resample))]

    def encode(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        features = self._backbone(pieces)
        width = features.shape[1]
        squares = merge_squares(features, pieces, self.merge, channel_first=False)
        # In float32 until they are normalised: the scaled means can pass float16's range.
        cells = squares.view(len(squares), -1, width).mean(dim=1, dtype=torch.float32)
        cells *= width**0.5
        if self._shift_and_scale:
            shift, scale = self._shift_and_scale
            cells.sub_(shift).mul_(scale)
        normed = functional.rms_norm(cells, (width,), eps=self._eps)
        return self.unpack(self._projection(normed.to(features.dtype)), pieces)


load = Gemma4Tower
