"""Gemma 3: SigLIP over each view, the mean of each square of patches, one projection."""

from collections.abc import Sequence
from typing import cast

import torch
from PIL import Image

from mmstitch.models.families.gemma3 import Gemma3Geometry
from mmstitch.models.model import Model
from mmstitch.types.layout import Layout
from mmstitch_encoder.picture import Picture
from mmstitch_encoder.towers.backbones.vit import Siglip, SiglipConfig
from mmstitch_encoder.towers.base import Piece, Tower
from mmstitch_encoder.towers.grids import merge_squares
from mmstitch_encoder.towers.layers import Linear, Norm
from mmstitch_encoder.towers.llava_projector import PROJECTOR_PREFIXES, TOWER_PREFIXES
from mmstitch_encoder.towers.patches import PixelConfig
from mmstitch_encoder.weights import Weights


class _PixelConfig(PixelConfig):
    resample: Image.Resampling = Image.Resampling.BILINEAR


class Gemma3Tower(Tower):
    def __init__(self, model: Model, weights: Weights) -> None:
        self._geometry = cast(Gemma3Geometry, model.family.geometry)
        config = model.checkpoint.parse(SiglipConfig, "vision_config")
        pixels = model.checkpoint.parse_image_config(_PixelConfig)
        super().__init__(config.patch_size, (config, pixels), merge=self._geometry.merge)
        self._resample = pixels.resample

        vision, own = weights.under(*TOWER_PREFIXES), weights.under(*PROJECTOR_PREFIXES)
        width, eps = config.hidden_size, config.layer_norm_eps
        self._vit = Siglip(vision, config, pixels, taps=[config.num_hidden_layers])
        self._norm = Norm.load(vision, "post_layernorm", "layer", width, eps)
        # Gemma stores a norm's weight less one. In half precision, the sum would lose its low bits.
        self._cell_norm = Norm(own.take("mm_soft_emb_norm.weight", width).float() + 1, None, eps)
        outputs = model.family.embedding_width
        self._projection = Linear(own.take("mm_input_projection_weight", width, outputs).T, None)

    def split(self, picture: Picture, layout: Layout) -> list[Piece]:
        crops = [picture.crop(*box) for box in self._geometry.crops(layout.size)]
        views = [picture, *crops]
        return [self.piece(view.resize(layout.canvas, self._resample)) for view in views]

    def encode(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        features = self._norm(self._vit(pieces))
        squares = merge_squares(features, pieces, self.merge, channel_first=False)
        cells = squares.view(len(squares), self.merge**2, -1).mean(dim=1, dtype=torch.float32)
        return self.unpack(self._projection(self._cell_norm(cells).to(features.dtype)), pieces)


load = Gemma3Tower
