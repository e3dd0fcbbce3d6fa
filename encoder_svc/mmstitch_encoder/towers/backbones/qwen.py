"""What the Qwen towers share: an image of any shape as one piece, with rotary positions."""

from collections.abc import Sequence
from itertools import groupby
from typing import ClassVar, cast

import torch
from pydantic import Field, PositiveInt

from mmstitch.models.families.qwen2_vl import QwenGeometry
from mmstitch.models.model import Model
from mmstitch.types.layout import Layout
from mmstitch_encoder.picture import Picture
from mmstitch_encoder.towers.backbones.base import ROPE_THETA_KEYS, BackboneConfig
from mmstitch_encoder.towers.base import Tower
from mmstitch_encoder.towers.nn.attention import SelfAttention
from mmstitch_encoder.towers.nn.blocks import Block
from mmstitch_encoder.towers.nn.grids import merge_squares
from mmstitch_encoder.towers.nn.mlp import Mlp
from mmstitch_encoder.towers.nn.norms import LayerNorm
from mmstitch_encoder.towers.nn.patches import ClipPixelConfig, PatchProjection, PixelConfig
from mmstitch_encoder.towers.nn.rope import rope_angles, rope_frequencies
from mmstitch_encoder.towers.piece import Piece
from mmstitch_encoder.weights import Weights

PREFIXES = ("visual.", "model.visual.")
NORM_EPS = 1e-6  # a constant of the reference


class QwenConfig(BackboneConfig):
    """The keys that every Qwen tower's vision_config has."""

    facts = BackboneConfig.facts.plus("temporal_patch_size", "rope_theta", "hidden_act")

    num_hidden_layers: PositiveInt = Field(32, validation_alias="depth")
    num_attention_heads: PositiveInt = Field(16, validation_alias="num_heads")
    patch_size: PositiveInt = 14
    temporal_patch_size: PositiveInt = 2
    rope_theta: float = Field(10000.0, validation_alias=ROPE_THETA_KEYS)
    hidden_act: str = "quick_gelu"


class QwenBlock(Block):
    """The block of Qwen2-VL and Qwen3-VL: LayerNorm, and a plain MLP that each names its way."""

    def __init__(self, weights: Weights, config: QwenConfig, *, up: str, down: str) -> None:
        width = config.hidden_size
        super().__init__(
            attention_norm=LayerNorm.load(weights, "norm1", width, NORM_EPS),
            mlp_norm=LayerNorm.load(weights, "norm2", width, NORM_EPS),
            attention=load_attention(weights, config),
            mlp=Mlp(
                weights,
                up=up,
                down=down,
                inputs=width,
                hidden=config.intermediate_size,
                outputs=width,
                activation=config.hidden_act,
                bias=True,
            ),
        )


def load_attention(weights: Weights, config: QwenConfig) -> SelfAttention:
    return SelfAttention(
        weights,
        qkv=("attn.qkv",),
        out="attn.proj",
        width=config.hidden_size,
        heads=config.num_attention_heads,
        bias=True,
    )


def load_merger(weights: Weights, *, up: str, down: str, cell_width: int, outputs: int) -> Mlp:
    """The projector, which turns a cell's patches, laid end to end, into one row."""
    return Mlp(
        weights,
        up=up,
        down=down,
        inputs=cell_width,
        hidden=cell_width,
        outputs=outputs,
        activation="gelu",
        bias=True,
    )


class QwenTower(Tower):
    """The base of the Qwen towers: the resize, the patch projection and the rotary angles."""

    video_pixel_config: ClassVar[type[PixelConfig]] = ClipPixelConfig

    def __init__(self, model: Model, visual: Weights, config: QwenConfig, *, bias: bool) -> None:
        """`bias` says whether the patch projection has one."""
        pixels = model.checkpoint.parse_image_config(ClipPixelConfig)
        merge = cast(QwenGeometry, model.family.geometry).merge
        super().__init__(patch_size=config.patch_size, configs=(config, pixels), merge=merge)
        self._resample = pixels.resample
        self.cell_width = config.hidden_size * merge**2

        width = config.hidden_size
        size = config.patch_size
        frames = config.temporal_patch_size
        kernel = visual.take("patch_embed.proj.weight", width, 3, frames, size, size)
        offsets = visual.take("patch_embed.proj.bias", width) if bias else None
        # The kernel spans the frames of a video. An image is each of them, so their weights add.
        for_image = kernel.float().sum(dim=2).to(kernel.dtype)
        for_frames = kernel.transpose(1, 2).flatten(1, 2)  # (width, frames * 3, size, size)
        self._projection_by_channels = {
            own.shape[1]: PatchProjection(own, offsets, pixels) for own in (for_image, for_frames)
        }
        self._frequencies = rope_frequencies(config.rope_theta, config.head_width // 4)

    def split(self, picture: Picture, layout: Layout) -> list[Piece]:
        return [self.piece(picture.resize(layout.canvas, self._resample))]

    def patches(self, pieces: Sequence[Piece]) -> torch.Tensor:
        """-> (patches of all pieces in reading order, width)"""
        parts = [
            self._projection_by_channels[channels](list(alike))
            for channels, alike in groupby(pieces, lambda piece: piece.pixels.shape[2])
        ]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def angles(self, pieces: Sequence[Piece]) -> torch.Tensor:
        return rope_angles(pieces, self._frequencies, self._frequencies)

    def cells(self, features: torch.Tensor, pieces: Sequence[Piece]) -> torch.Tensor:
        """(patches, width) -> (cells, cell width)"""
        return merge_squares(features, pieces, self.merge, channel_first=False)
