"""DeepSeek-V4.1: each image is one piece, with rotary positions and a 3 by 3 merge."""

from collections.abc import Sequence
from typing import cast

import torch
from PIL import Image

from mmstitch.models.families.deepseek_v41 import DeepseekGeometry
from mmstitch.models.model import Model
from mmstitch.types.layout import Layout, RowRole
from mmstitch_encoder.picture import Picture
from mmstitch_encoder.towers.backbones.base import BackboneConfig
from mmstitch_encoder.towers.base import Tower
from mmstitch_encoder.towers.nn.attention import SelfAttention
from mmstitch_encoder.towers.nn.blocks import Block, BlockStack
from mmstitch_encoder.towers.nn.grids import merge_squares
from mmstitch_encoder.towers.nn.mlp import GatedMlp, Mlp
from mmstitch_encoder.towers.nn.norms import RmsNorm
from mmstitch_encoder.towers.nn.patches import PatchProjection, PixelConfig
from mmstitch_encoder.towers.nn.rope import rope_angles, rope_frequencies
from mmstitch_encoder.towers.piece import Piece
from mmstitch_encoder.weights import Weights

# Constants of the reference. The text model's rms_norm_eps is another number.
_GREY = 127
_NORM_EPS = 1e-6


class _DeepseekVisionConfig(BackboneConfig):
    facts = BackboneConfig.facts.plus("rope_theta")

    rope_theta: float


class DeepseekBlock(Block):
    """DeepSeek's block: RMSNorm, attention with biases, and a SwiGLU without."""

    def __init__(self, weights: Weights, config: BackboneConfig) -> None:
        width = config.hidden_size
        super().__init__(
            attention_norm=RmsNorm.load(weights, "norm1", width, _NORM_EPS),
            mlp_norm=RmsNorm.load(weights, "norm2", width, _NORM_EPS),
            attention=SelfAttention(
                weights,
                qkv=("attn.wqkv",),
                out="attn.wo",
                width=width,
                heads=config.num_attention_heads,
                bias=True,
            ),
            mlp=GatedMlp(
                weights,
                gate_up=("mlp.w1",),
                down="mlp.w2",
                width=width,
                hidden=config.intermediate_size,
                activation="silu",
                bias=False,
            ),
        )


class DeepseekTower(Tower):
    """DeepSeek-V4.1's tower, its projector (the "aligner"), and its three delimiter rows."""

    def __init__(self, model: Model, weights: Weights) -> None:
        config = model.checkpoint.parse(_DeepseekVisionConfig, "vision_config")
        merge = cast(DeepseekGeometry, model.family.geometry).merge
        width = config.hidden_size
        patch = config.patch_size
        vision = weights.under("vision.")

        def load_block(index: int) -> Block:
            return DeepseekBlock(vision.under(f"blocks.{index}."), config)

        self._patches = PatchProjection(
            vision.take("patch_embed.proj.weight", width, 3 * patch**2).view(-1, 3, patch, patch),
            vision.take("patch_embed.proj.bias", width),
            PixelConfig(),
            rounded_to=torch.bfloat16,  # the references do so whatever the tower's dtype
        )
        self._frequencies = rope_frequencies(config.rope_theta, config.head_width // 4)
        self._blocks = BlockStack(load_block, [config.num_hidden_layers], config.head_width)
        self._norm = RmsNorm.load(vision, "norm", width, _NORM_EPS)

        outputs = model.family.embedding_width
        self._aligner = Mlp(
            weights,
            up="aligner.w1",
            down="aligner.w2",
            inputs=width * merge**2,
            hidden=outputs,
            outputs=outputs,
            activation="gelu",
            bias=True,
        )
        roles = (RowRole.START, RowRole.NEWLINE, RowRole.END)
        delimiters = {role: weights.take(f"image_{role}", outputs) for role in roles}
        super().__init__(patch_size=patch, configs=(config,), merge=merge, separators=delimiters)

    def split(self, picture: Picture, layout: Layout) -> list[Piece]:
        content = picture.resize(layout.content, Image.Resampling.BICUBIC)
        canvas = content.centre_on(layout.canvas, _GREY, round_to_even=True)
        return [self.piece(canvas)]

    def encode(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        angles = rope_angles(pieces, self._frequencies, self._frequencies)
        x = self._patches(pieces)
        x = self._blocks(x, [piece.patches for piece in pieces], angles)
        cells = merge_squares(self._norm(x), pieces, self.merge, channel_first=True)
        return self.unpack(self._aligner(cells), pieces)


load = DeepseekTower
