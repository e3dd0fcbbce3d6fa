"""DeepSeek-V4.1: each picture is one piece, with rotary positions and a 3 by 3 merge."""

from collections.abc import Sequence
from typing import cast

import torch
from PIL import Image

from mmstitch.models.families.deepseek_v41 import DeepseekGeometry
from mmstitch.models.model import Model
from mmstitch.types.layout import Layout, RowRole
from mmstitch_encoder.picture import Picture
from mmstitch_encoder.towers.backbones.base import BackboneConfig
from mmstitch_encoder.towers.base import Piece, Tower
from mmstitch_encoder.towers.blocks import BlockNames, BlockShape, BlockStack
from mmstitch_encoder.towers.grids import frequencies, merge_squares, rotary_angles
from mmstitch_encoder.towers.layers import Norm, Projector
from mmstitch_encoder.towers.patches import PatchProjection, PixelConfig
from mmstitch_encoder.weights import Weights

# Constants of the reference. The text model's rms_norm_eps is another number.
_GREY = 127
_NORM_EPS = 1e-6
_NAMES = BlockNames(
    block="blocks.{}.",
    attention_norm="norm1",
    qkv=("attn.wqkv",),
    attention_out="attn.wo",
    mlp_norm="norm2",
    mlp_in=("mlp.w1",),
    mlp_out="mlp.w2",
)


class _VisionConfig(BackboneConfig):
    rope_theta: float


class DeepseekTower(Tower):
    def __init__(self, model: Model, weights: Weights) -> None:
        config = model.checkpoint.parse(_VisionConfig, "vision_config")
        merge = cast(DeepseekGeometry, model.family.geometry).merge
        width, heads, patch = config.hidden_size, config.num_attention_heads, config.patch_size

        vision = weights.under("vision.")
        self._patches = PatchProjection(
            vision.take("patch_embed.proj.weight", width, 3 * patch**2).view(-1, 3, patch, patch),
            vision.take("patch_embed.proj.bias", width),
            PixelConfig(),
            rounded_to=torch.bfloat16,  # the references do so whatever the tower's dtype
        )
        self._frequencies = frequencies(config.rope_theta, width // heads // 4)
        mlp_width = config.intermediate_size
        shape = BlockShape(
            width, heads, mlp_width, "silu", "rms", _NORM_EPS, gated=True, mlp_bias=False
        )
        self._blocks = BlockStack(vision, _NAMES, shape, taps=[config.num_hidden_layers])
        self._norm = Norm.load(vision, "norm", "rms", width, _NORM_EPS)

        merged, outputs = width * merge**2, model.family.embedding_width
        self._aligner = Projector.load(
            weights, ("aligner.w1", "aligner.w2"), merged, outputs, "gelu", bias=True
        )
        roles = (RowRole.START, RowRole.NEWLINE, RowRole.END)
        delimiters = {role: weights.take(f"image_{role}", outputs) for role in roles}
        super().__init__(patch, (config,), delimiters, merge)

    def split(self, picture: Picture, layout: Layout) -> list[Piece]:
        content = picture.resize(layout.content, Image.Resampling.BICUBIC)
        return [self.piece(content.centre_on(layout.canvas, _GREY, round_to_even=True))]

    def encode(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        angles = rotary_angles(pieces, self._frequencies, self._frequencies)
        x = self._blocks(self._patches(pieces), [piece.patches for piece in pieces], angles)
        cells = merge_squares(self._norm(x), pieces, self.merge, channel_first=True)
        return self.unpack(self._aligner(cells), pieces)


load = DeepseekTower
