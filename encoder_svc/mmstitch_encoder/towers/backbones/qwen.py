"""What the Qwen towers share: a picture of any shape as one piece, with rotary positions."""

from collections.abc import Sequence
from typing import cast

import torch
from pydantic import AliasChoices, AliasPath, Field, PositiveInt

from mmstitch.models.families.qwen2_vl import QwenGeometry
from mmstitch.models.model import Model
from mmstitch.types.layout import Layout
from mmstitch_encoder.picture import Picture
from mmstitch_encoder.towers.backbones.base import BackboneConfig
from mmstitch_encoder.towers.base import Piece, Tower
from mmstitch_encoder.towers.blocks import BlockNames
from mmstitch_encoder.towers.grids import frequencies, merge_squares, rotary_angles
from mmstitch_encoder.towers.patches import ClipPixelConfig, PatchProjection
from mmstitch_encoder.weights import Weights

PREFIXES = ("visual.", "model.visual.")
NORM_EPS = 1e-6  # a constant of the reference


def block_names(*mlp: str) -> BlockNames:
    *mlp_in, mlp_out = (f"mlp.{name}" for name in mlp)
    return BlockNames(
        "blocks.{}.", "norm1", ("attn.qkv",), "attn.proj", "norm2", tuple(mlp_in), mlp_out
    )


class QwenConfig(BackboneConfig):
    num_hidden_layers: PositiveInt = Field(32, validation_alias="depth")
    num_attention_heads: PositiveInt = Field(16, validation_alias="num_heads")
    patch_size: PositiveInt = 14
    temporal_patch_size: PositiveInt = 2
    rope_theta: float = Field(
        10000.0,
        validation_alias=AliasChoices(AliasPath("rope_parameters", "rope_theta"), "rope_theta"),
    )


class QwenTower(Tower):
    def __init__(self, model: Model, visual: Weights, config: QwenConfig, *, bias: bool) -> None:
        pixels = model.checkpoint.parse_image_config(ClipPixelConfig)
        merge = cast(QwenGeometry, model.family.geometry).merge
        super().__init__(config.patch_size, (config, pixels), merge=merge)
        self._resample = pixels.resample
        width, size, frames = config.hidden_size, config.patch_size, config.temporal_patch_size
        kernel = visual.take("patch_embed.proj.weight", width, 3, frames, size, size)
        # The kernel spans the frames of a video. A picture is each of them, so their weights add.
        self.patches = PatchProjection(
            kernel.float().sum(dim=2).to(kernel.dtype),
            visual.take("patch_embed.proj.bias", width) if bias else None,
            pixels,
        )
        self._frequencies = frequencies(config.rope_theta, width // config.num_attention_heads // 4)

    def split(self, picture: Picture, layout: Layout) -> list[Piece]:
        return [self.piece(picture.resize(layout.canvas, self._resample))]

    def angles(self, pieces: Sequence[Piece]) -> torch.Tensor:
        return rotary_angles(pieces, self._frequencies, self._frequencies)

    def cells(self, features: torch.Tensor, pieces: Sequence[Piece]) -> torch.Tensor:
        return merge_squares(features, pieces, self.merge, channel_first=False)
