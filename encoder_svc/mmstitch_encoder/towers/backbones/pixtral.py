"""Pixtral's vision transformer: a picture of any shape, with rotary positions."""

from collections.abc import Sequence

import torch
from pydantic import AliasChoices, AliasPath, Field, PositiveInt

from mmstitch_encoder.towers.backbones.base import BackboneConfig
from mmstitch_encoder.towers.base import Piece
from mmstitch_encoder.towers.blocks import BlockNames, BlockShape, BlockStack
from mmstitch_encoder.towers.grids import frequencies, rotary_angles
from mmstitch_encoder.towers.layers import Norm
from mmstitch_encoder.towers.patches import PatchProjection, PixelConfig
from mmstitch_encoder.weights import Weights

_NORM_EPS = 1e-5  # a constant of the reference
_NAMES = BlockNames(
    block="transformer.layers.{}.",
    attention_norm="attention_norm",
    qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    attention_out="attention.o_proj",
    mlp_norm="ffn_norm",
    mlp_in=("feed_forward.gate_proj", "feed_forward.up_proj"),
    mlp_out="feed_forward.down_proj",
)


class PixtralConfig(BackboneConfig):
    hidden_size: PositiveInt = 1024
    intermediate_size: PositiveInt = 4096
    num_hidden_layers: PositiveInt = 24
    num_attention_heads: PositiveInt = 16
    patch_size: PositiveInt = 16
    hidden_act: str = "gelu"
    rope_theta: float = Field(
        10000.0,
        validation_alias=AliasChoices(AliasPath("rope_parameters", "rope_theta"), "rope_theta"),
    )


class Pixtral:
    def __init__(
        self, weights: Weights, config: PixtralConfig, pixels: PixelConfig, taps: Sequence[int]
    ) -> None:
        width, heads = config.hidden_size, config.num_attention_heads
        self._patches = PatchProjection.load(
            weights, "patch_conv", width, config.patch_size, pixels, bias=False
        )
        self._norm = Norm.load(weights, "ln_pre", "rms", width, _NORM_EPS)
        self._frequencies = frequencies(config.rope_theta, width // heads // 2)
        shape = BlockShape(
            width,
            heads,
            config.intermediate_size,
            config.hidden_act,
            "rms",
            _NORM_EPS,
            gated=True,
            attention_bias=False,
            mlp_bias=False,
        )
        self._blocks = BlockStack(weights, _NAMES, shape, taps)

    def __call__(self, pieces: Sequence[Piece]) -> torch.Tensor:
        # Rows and columns take the frequencies in turn.
        angles = rotary_angles(pieces, self._frequencies[0::2], self._frequencies[1::2])
        x = self._norm(self._patches(pieces))
        return self._blocks(x, [piece.patches for piece in pieces], angles)
