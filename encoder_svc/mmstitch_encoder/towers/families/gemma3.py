"""Gemma 3: SigLIP over each view, the mean of each square of patches, one projection."""

from collections.abc import Sequence
from typing import cast

import torch
from PIL import Image

from mmstitch.models.families.gemma3 import Gemma3Geometry, crop_boxes
from mmstitch.models.model import Model
from mmstitch.types.layout import Layout
from mmstitch_encoder.picture import Picture
from mmstitch_encoder.towers.backbones.llava import PROJECTOR_PREFIXES, TOWER_PREFIXES
from mmstitch_encoder.towers.backbones.vit import Siglip, SiglipConfig
from mmstitch_encoder.towers.base import Tower
from mmstitch_encoder.towers.nn.grids import merge_squares
from mmstitch_encoder.towers.nn.linear import Linear
from mmstitch_encoder.towers.nn.norms import LayerNorm, RmsNorm
from mmstitch_encoder.towers.nn.patches import PixelConfig
from mmstitch_encoder.towers.piece import Piece
from mmstitch_encoder.weights import Weights


class _Gemma3PixelConfig(PixelConfig):
    resample: Image.Resampling = Image.Resampling.BILINEAR


class Gemma3Tower(Tower):
    """Gemma 3's tower and projector."""

    def __init__(self, model: Model, weights: Weights) -> None:
        merge = cast(Gemma3Geometry, model.family.geometry).merge
        config = model.checkpoint.parse(SiglipConfig, "vision_config")
        pixels = model.checkpoint.parse_image_config(_Gemma3PixelConfig)
        super().__init__(patch_size=config.patch_size, configs=(config, pixels), merge=merge)
        self._resample = pixels.resample
        width = config.hidden_size
        eps = config.layer_norm_eps

        vision = weights.under(*TOWER_PREFIXES)
        self._backbone = Siglip(vision, config, pixels, feature_layers=[config.num_hidden_layers])
        self._norm = LayerNorm.load(vision, "post_layernorm", width, eps)

        projector = weights.under(*PROJECTOR_PREFIXES)
        # Gemma stores a norm's weight less one. In half precision, the sum would lose its low bits.
        norm_weight = projector.take("mm_soft_emb_norm.weight", width).float() + 1
        self._cell_norm = RmsNorm(norm_weight, eps)
        matrix = projector.take("mm_input_projection_weight", width, model.family.embedding_width)
        self._projection = Linear(matrix.T, bias=None)

    def split(self, picture: Picture, layout: Layout) -> list[Piece]:
        crops = [picture.crop(*box) for box in crop_boxes(layout)]
        views = [picture, *crops]
        return [self.piece(view.resize(layout.canvas, self._resample)) for view in views]

    def encode(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        features = self._norm(self._backbone(pieces))
        squares = merge_squares(features, pieces, self.merge, channel_first=False)
        cells = squares.view(len(squares), self.merge**2, -1).mean(dim=1, dtype=torch.float32)
        cells = self._cell_norm(cells).to(features.dtype)
        return self.unpack(self._projection(cells), pieces)


load = Gemma3Tower
