"""Idefics3 and SmolVLM: SigLIP over each tile, a merge of neighbouring patches, one projection."""

from collections.abc import Sequence
from typing import cast

import torch
from PIL import Image
from pydantic import PositiveInt

from mmstitch.models.families.idefics3 import Idefics3Geometry
from mmstitch.models.model import Model
from mmstitch.types.layout import Layout, Size
from mmstitch_encoder.picture import Picture
from mmstitch_encoder.towers.backbones.vit import Siglip, SiglipConfig
from mmstitch_encoder.towers.base import Tower
from mmstitch_encoder.towers.nn.grids import merge_squares
from mmstitch_encoder.towers.nn.linear import Linear
from mmstitch_encoder.towers.nn.norms import LayerNorm
from mmstitch_encoder.towers.nn.patches import PixelConfig
from mmstitch_encoder.towers.piece import Piece
from mmstitch_encoder.weights import Weights


class _Idefics3VisionConfig(SiglipConfig):
    hidden_size: PositiveInt = 1152
    num_attention_heads: PositiveInt = 16
    patch_size: PositiveInt = 32


class _Idefics3PixelConfig(PixelConfig):
    resample: Image.Resampling = Image.Resampling.LANCZOS


class Idefics3Tower(Tower):
    """The tower and projector of Idefics3 and SmolVLM."""

    video_pixel_config = _Idefics3PixelConfig

    def __init__(self, model: Model, weights: Weights) -> None:
        geometry = cast(Idefics3Geometry, model.family.geometry)
        config = model.checkpoint.parse(_Idefics3VisionConfig, "vision_config")
        pixels = model.checkpoint.parse_image_config(_Idefics3PixelConfig)
        super().__init__(
            patch_size=config.patch_size, configs=(config, pixels), merge=geometry.merge
        )
        self._tile = geometry.tile
        self._resample = pixels.resample
        width = config.hidden_size

        vision = weights.under("model.vision_model.", "vision_model.")
        self._backbone = Siglip(vision, config, pixels, feature_layers=[config.num_hidden_layers])
        self._backbone.positions = self._backbone.positions[_position_ids(config.side)]
        self._norm = LayerNorm.load(vision, "post_layernorm", width, config.layer_norm_eps)
        self._projection = Linear.load(
            weights.under("model.connector.", "connector."),
            "modality_projection.proj",
            inputs=width * self.merge**2,
            outputs=model.family.embedding_width,
            bias=False,
        )

    def split(self, picture: Picture, layout: Layout) -> list[Piece]:
        # The reference resizes in three steps, each from the last one's rounded pixels.
        assert layout.first_resize
        tile = self._tile
        scaled = picture.resize(layout.first_resize, self._resample)
        canvas = scaled.resize(layout.canvas, self._resample)
        whole = self.piece(canvas.resize(Size(tile, tile), self._resample))
        return [*self.tiles(canvas, tile), whole] if layout.grids["tiles"].area else [whole]

    def encode(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        features = self._norm(self._backbone(pieces))
        cells = merge_squares(features, pieces, self.merge, channel_first=False)
        return self.unpack(self._projection(cells), pieces)


def _position_ids(side: int) -> torch.Tensor:
    """The reference sorts each patch's fraction of the side into buckets, in float32.

    That is the identity for the released sizes, but for others (19, 25, 29, ...) rounding puts
    some patches one bucket early.
    """
    fractions = torch.arange(side) * (1 / torch.tensor(side))
    buckets = torch.bucketize(fractions, torch.arange(1 / side, 1.0, 1 / side), right=True)
    return (buckets[:, None] * side + buckets).flatten()


load = Idefics3Tower
