"""Pixtral and Mistral 3: each picture is one piece, and one segment of the packed batch."""

from collections.abc import Sequence
from typing import Literal, cast

import torch

from mmstitch.models.checkpoint import Config
from mmstitch.models.families.pixtral import PixtralGeometry, merges_patches
from mmstitch.models.model import Model
from mmstitch.types.layout import Layout
from mmstitch_encoder.picture import Picture
from mmstitch_encoder.towers.backbones.pixtral import Pixtral, PixtralConfig
from mmstitch_encoder.towers.base import Piece, Tower
from mmstitch_encoder.towers.grids import merge_squares
from mmstitch_encoder.towers.layers import Linear, Norm
from mmstitch_encoder.towers.llava_projector import (
    PROJECTOR_PREFIXES,
    TOWER_PREFIXES,
    ProjectorConfig,
    load_projector,
)
from mmstitch_encoder.towers.patches import ClipPixelConfig
from mmstitch_encoder.weights import Weights


class _PixtralProjectorConfig(ProjectorConfig):
    vision_feature_select_strategy: Literal["full"]  # the tower has no class token to drop


class _Mistral3ProjectorConfig(ProjectorConfig):
    vision_feature_layer: int | tuple[int] = -1
    multimodal_projector_bias: bool = False


class _TextNormConfig(Config):
    rms_norm_eps: float


class PixtralTower(Tower):
    def __init__(self, model: Model, weights: Weights) -> None:
        checkpoint = model.checkpoint
        merge = cast(PixtralGeometry, model.family.geometry).merge
        merges = merges_patches(checkpoint)
        vision = checkpoint.parse(PixtralConfig, "vision_config")
        pixels = checkpoint.parse_image_config(ClipPixelConfig)
        kind: type[ProjectorConfig] = (
            _Mistral3ProjectorConfig if merges else _PixtralProjectorConfig
        )
        config = checkpoint.parse(kind)
        settings: list[Config] = [vision, pixels, config]
        self._resample = pixels.resample

        taps, width = vision.taps(config.vision_feature_layer), vision.hidden_size
        self._backbone = Pixtral(weights.under(*TOWER_PREFIXES), vision, pixels, taps)
        self._merger: tuple[Norm, Linear] | None = None
        if merges:
            text = checkpoint.parse_with_defaults(_TextNormConfig, "text_config", "mistral")
            settings.append(text)
            own, inputs = weights.under(*PROJECTOR_PREFIXES), width * merge**2
            self._merger = (
                Norm.load(own, "norm", "rms", width, text.rms_norm_eps),
                Linear.load(
                    own, "patch_merger.merging_layer", inputs=inputs, outputs=width, bias=False
                ),
            )
        self._projector = load_projector(
            weights, config, width * len(taps), model.family.embedding_width
        )
        super().__init__(vision.patch_size, settings, merge=merge)

    def split(self, picture: Picture, layout: Layout) -> list[Piece]:
        return [self.piece(picture.resize(layout.canvas, self._resample))]

    def encode(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        features = self._backbone(pieces)
        if self._merger:
            norm, merge = self._merger
            features = merge(merge_squares(norm(features), pieces, self.merge, channel_first=True))
        return self.unpack(self._projector(features), pieces)


load = PixtralTower
