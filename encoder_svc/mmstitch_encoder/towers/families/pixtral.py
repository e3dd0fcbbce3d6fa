"""Pixtral and Mistral 3: each image is one piece, and one segment of the packed batch."""

from collections.abc import Sequence
from typing import Literal, cast

import torch

from mmstitch.models.facts import DigestedConfig, Facts
from mmstitch.models.families.pixtral import PixtralGeometry, merges_patches
from mmstitch.models.model import Model
from mmstitch.types.layout import Layout
from mmstitch_encoder.picture import Picture
from mmstitch_encoder.towers.backbones.llava import (
    PROJECTOR_PREFIXES,
    TOWER_PREFIXES,
    ProjectorConfig,
    load_projector,
)
from mmstitch_encoder.towers.backbones.pixtral import Pixtral, PixtralConfig
from mmstitch_encoder.towers.base import Tower
from mmstitch_encoder.towers.nn.grids import merge_squares
from mmstitch_encoder.towers.nn.linear import Linear
from mmstitch_encoder.towers.nn.norms import RmsNorm
from mmstitch_encoder.towers.nn.patches import ClipPixelConfig
from mmstitch_encoder.towers.piece import Piece
from mmstitch_encoder.weights import Weights


class _PixtralProjectorConfig(ProjectorConfig):
    vision_feature_select_strategy: Literal["full"]  # the tower has no class token to drop


class _Mistral3ProjectorConfig(ProjectorConfig):
    vision_feature_layer: int | tuple[int] = -1
    multimodal_projector_bias: bool = False


class _Mistral3TextConfig(DigestedConfig):
    facts = Facts(always=("rms_norm_eps",))

    rms_norm_eps: float


class PixtralTower(Tower):
    """Pixtral's tower and projector, which give one row for each patch."""

    def __init__(self, model: Model, weights: Weights) -> None:
        vision = model.checkpoint.parse(PixtralConfig, "vision_config")
        pixels = model.checkpoint.parse_image_config(ClipPixelConfig)
        config = model.checkpoint.parse(_PixtralProjectorConfig)
        super().__init__(patch_size=vision.patch_size, configs=(vision, pixels, config))
        self._resample = pixels.resample

        feature_layers = vision.feature_layers(config.vision_feature_layer)
        self._backbone = Pixtral(weights.under(*TOWER_PREFIXES), vision, pixels, feature_layers)
        inputs = vision.hidden_size * len(feature_layers)
        self._projector = load_projector(weights, config, inputs, model.family.embedding_width)

    def split(self, picture: Picture, layout: Layout) -> list[Piece]:
        return [self.piece(picture.resize(layout.canvas, self._resample))]

    def encode(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        features = self._backbone(pieces)
        return self.unpack(self._projector(features), pieces)


class Mistral3Tower(Tower):
    """Mistral 3's tower: Pixtral's backbone, a learned merge of patches, and the projector."""

    def __init__(self, model: Model, weights: Weights) -> None:
        checkpoint = model.checkpoint
        vision = checkpoint.parse(PixtralConfig, "vision_config")
        pixels = checkpoint.parse_image_config(ClipPixelConfig)
        config = checkpoint.parse(_Mistral3ProjectorConfig)
        text = checkpoint.parse_with_defaults(_Mistral3TextConfig, "text_config", "mistral")
        merge = cast(PixtralGeometry, model.family.geometry).merge
        super().__init__(
            patch_size=vision.patch_size, configs=(vision, pixels, config, text), merge=merge
        )
        self._resample = pixels.resample

        feature_layers = vision.feature_layers(config.vision_feature_layer)
        self._backbone = Pixtral(weights.under(*TOWER_PREFIXES), vision, pixels, feature_layers)
        width = vision.hidden_size
        projector = weights.under(*PROJECTOR_PREFIXES)
        self._norm = RmsNorm.load(projector, "norm", width, text.rms_norm_eps)
        self._merger = Linear.load(
            projector,
            "patch_merger.merging_layer",
            inputs=width * merge**2,
            outputs=width,
            bias=False,
        )
        self._projector = load_projector(weights, config, width, model.family.embedding_width)

    def split(self, picture: Picture, layout: Layout) -> list[Piece]:
        return [self.piece(picture.resize(layout.canvas, self._resample))]

    def encode(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        features = self._norm(self._backbone(pieces))
        squares = merge_squares(features, pieces, self.merge, channel_first=True)
        cells = self._merger(squares)
        return self.unpack(self._projector(cells), pieces)


def load(model: Model, weights: Weights) -> Tower:
    if merges_patches(model.checkpoint):
        return Mistral3Tower(model, weights)
    return PixtralTower(model, weights)
