"""Pixtral's vision transformer: an image of any shape, with rotary positions."""

from collections.abc import Sequence

import torch
from pydantic import Field, PositiveInt

from mmstitch_encoder.towers.backbones.base import ROPE_THETA_KEYS, BackboneConfig
from mmstitch_encoder.towers.nn.attention import SelfAttention
from mmstitch_encoder.towers.nn.blocks import Block, BlockStack
from mmstitch_encoder.towers.nn.mlp import GatedMlp
from mmstitch_encoder.towers.nn.norms import RmsNorm
from mmstitch_encoder.towers.nn.patches import PatchProjection, PixelConfig
from mmstitch_encoder.towers.nn.rope import rope_angles, rope_frequencies
from mmstitch_encoder.towers.piece import Piece
from mmstitch_encoder.weights import Weights

_NORM_EPS = 1e-5  # a constant of the reference


class PixtralConfig(BackboneConfig):
    """The vision_config of a Pixtral backbone."""

    facts = BackboneConfig.facts.plus("hidden_act", "rope_theta")

    hidden_size: PositiveInt = 1024
    intermediate_size: PositiveInt = 4096
    num_hidden_layers: PositiveInt = 24
    num_attention_heads: PositiveInt = 16
    patch_size: PositiveInt = 16
    hidden_act: str = "gelu"
    rope_theta: float = Field(10000.0, validation_alias=ROPE_THETA_KEYS)


class PixtralBlock(Block):
    """Pixtral's block: RMSNorm, no biases, and a gated MLP."""

    qkv_names = ("attention.q_proj", "attention.k_proj", "attention.v_proj")
    out_name = "attention.o_proj"
    gate_up_names = ("feed_forward.gate_proj", "feed_forward.up_proj")
    down_name = "feed_forward.down_proj"

    def __init__(self, weights: Weights, config: PixtralConfig) -> None:
        width = config.hidden_size
        super().__init__(
            attention_norm=RmsNorm.load(weights, "attention_norm", width, _NORM_EPS),
            mlp_norm=RmsNorm.load(weights, "ffn_norm", width, _NORM_EPS),
            attention=SelfAttention(
                weights,
                qkv=self.qkv_names,
                out=self.out_name,
                width=width,
                heads=config.num_attention_heads,
                bias=False,
            ),
            mlp=GatedMlp(
                weights,
                gate_up=self.gate_up_names,
                down=self.down_name,
                width=width,
                hidden=config.intermediate_size,
                activation=config.hidden_act,
                bias=False,
            ),
        )


class Pixtral:
    """The Pixtral backbone."""

    def __init__(
        self,
        weights: Weights,
        config: PixtralConfig,
        pixels: PixelConfig,
        feature_layers: Sequence[int],
        block_class: type[PixtralBlock] = PixtralBlock,
    ) -> None:
        def load_block(index: int) -> Block:
            return block_class(weights.under(f"transformer.layers.{index}."), config)

        width = config.hidden_size
        self._patches = PatchProjection.load(
            weights, "patch_conv", width, config.patch_size, pixels, bias=False
        )
        self._norm = RmsNorm.load(weights, "ln_pre", width, _NORM_EPS)
        self._frequencies = rope_frequencies(config.rope_theta, config.head_width // 2)
        self._blocks = BlockStack(load_block, feature_layers, config.head_width)

    def __call__(self, pieces: Sequence[Piece]) -> torch.Tensor:
        # Rows and columns take alternate frequencies.
        angles = rope_angles(pieces, self._frequencies[0::2], self._frequencies[1::2])
        x = self._norm(self._patches(pieces))
        return self._blocks(x, [piece.patches for piece in pieces], angles)
