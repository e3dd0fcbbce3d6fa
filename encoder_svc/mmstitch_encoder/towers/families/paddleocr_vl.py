"""PaddleOCR-VL: SigLIP's blocks over an image of any shape, with learned and rotary positions."""

from collections.abc import Sequence
from typing import cast

import torch
from pydantic import Field, PositiveInt

from mmstitch.models.families.paddleocr_vl import PaddleGeometry
from mmstitch.models.model import Model
from mmstitch.types.layout import Layout
from mmstitch_encoder.picture import Picture
from mmstitch_encoder.towers.backbones.base import ROPE_THETA_KEYS, require_plain_rope
from mmstitch_encoder.towers.backbones.qwen import load_merger
from mmstitch_encoder.towers.backbones.vit import SiglipConfig, VitBlock
from mmstitch_encoder.towers.base import Tower
from mmstitch_encoder.towers.nn.blocks import Block, BlockStack
from mmstitch_encoder.towers.nn.grids import merge_squares
from mmstitch_encoder.towers.nn.norms import LayerNorm
from mmstitch_encoder.towers.nn.patches import ClipPixelConfig, PatchProjection
from mmstitch_encoder.towers.nn.positions import StretchedPositions
from mmstitch_encoder.towers.nn.rope import rope_angles, rope_frequencies
from mmstitch_encoder.towers.piece import Piece
from mmstitch_encoder.weights import Weights

# The released checkpoints' names, and those that transformers uses in memory.
_TOWER_PREFIXES = ("visual.vision_model.", "model.visual.vision_model.")
_PROJECTOR_PREFIXES = ("mlp_AR.", "model.projector.")
_PROJECTOR_NORM_EPS = 1e-5  # a constant of the reference


class _PaddleVisionConfig(SiglipConfig):
    facts = SiglipConfig.facts.plus("rope_theta")

    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 4304
    num_hidden_layers: PositiveInt = 27
    num_attention_heads: PositiveInt = 16
    patch_size: PositiveInt = 14
    image_size: PositiveInt = 384
    rope_theta: float = Field(10000.0, validation_alias=ROPE_THETA_KEYS)


class PaddleTower(Tower):
    """PaddleOCR-VL's tower and projector."""

    def __init__(self, model: Model, weights: Weights) -> None:
        require_plain_rope(model.checkpoint)
        config = model.checkpoint.parse(_PaddleVisionConfig, "vision_config")
        pixels = model.checkpoint.parse_image_config(ClipPixelConfig)
        merge = cast(PaddleGeometry, model.family.geometry).merge
        super().__init__(patch_size=config.patch_size, configs=(config, pixels), merge=merge)
        self._resample = pixels.resample
        width = config.hidden_size

        tower = weights.under(*_TOWER_PREFIXES)
        self._patches = PatchProjection.load(
            tower, "embeddings.patch_embedding", width, config.patch_size, pixels, bias=True
        )
        table = tower.take("embeddings.position_embedding.weight", config.side**2, width)
        self._positions = StretchedPositions(table, "bilinear")
        self._frequencies = rope_frequencies(config.rope_theta, config.head_width // 4)

        def load_block(index: int) -> Block:
            return VitBlock(tower.under(f"encoder.layers.{index}."), config)

        self._blocks = BlockStack(load_block, [config.num_hidden_layers], config.head_width)
        self._norm = LayerNorm.load(tower, "post_layernorm", width, config.layer_norm_eps)

        projector = weights.under(*_PROJECTOR_PREFIXES)
        self._projector_norm = LayerNorm.load(projector, "pre_norm", width, _PROJECTOR_NORM_EPS)
        self._projector = load_merger(
            projector,
            up="linear_1",
            down="linear_2",
            cell_width=width * merge**2,
            outputs=model.family.embedding_width,
        )

    def split(self, picture: Picture, layout: Layout) -> list[Piece]:
        return [self.piece(picture.resize(layout.canvas, self._resample))]

    def encode(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        x = self._patches(pieces)
        self._positions.add_to(x, pieces)
        angles = rope_angles(pieces, self._frequencies, self._frequencies)
        x = self._blocks(x, [piece.patches for piece in pieces], angles)
        features = self._projector_norm(self._norm(x))
        cells = merge_squares(features, pieces, self.merge, channel_first=False)
        return self.unpack(self._projector(cells), pieces)


load = PaddleTower
