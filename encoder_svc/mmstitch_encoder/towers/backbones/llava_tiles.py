"""What LLaVA 1.5 and LLaVA-NeXT share: a row for each patch of a square tile, over any backbone."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from mmstitch.errors import SetupError
from mmstitch.models.model import Model
from mmstitch_encoder.towers.backbones.base import Backbone, BackboneConfig
from mmstitch_encoder.towers.backbones.llava import TOWER_PREFIXES, ProjectorConfig, load_projector
from mmstitch_encoder.towers.backbones.pixtral import Pixtral, PixtralConfig
from mmstitch_encoder.towers.backbones.vit import Clip, ClipConfig, Siglip, SiglipConfig
from mmstitch_encoder.towers.nn.patches import PixelConfig
from mmstitch_encoder.towers.piece import Piece
from mmstitch_encoder.weights import Weights


class _BackboneKind(NamedTuple):
    load: Callable[..., Backbone]
    config: type[BackboneConfig]
    strategy: str  # the vision_feature_select_strategy that leaves one row for each patch


# By vision_config's model_type.
_BACKBONES = {
    "clip_vision_model": _BackboneKind(Clip, ClipConfig, "default"),
    "siglip_vision_model": _BackboneKind(Siglip, SiglipConfig, "full"),
    "pixtral": _BackboneKind(Pixtral, PixtralConfig, "full"),
}


class TileEncoder:
    """The backbone that a config names, up to its feature layers, and the projector after it."""

    def __init__(self, model: Model, weights: Weights, pixels: PixelConfig) -> None:
        checkpoint = model.checkpoint
        name = str(checkpoint.section("vision_config").get("model_type", "clip_vision_model"))
        if name not in _BACKBONES:
            raise SetupError(
                f"config.json: vision_config: model_type: unsupported tower {name!r}; "
                f"supported: {', '.join(_BACKBONES)}"
            )
        kind = _BACKBONES[name]
        vision = checkpoint.parse(kind.config, "vision_config")
        config = checkpoint.parse(ProjectorConfig)
        if config.vision_feature_select_strategy != kind.strategy:
            raise SetupError(
                f"config.json: a {name} tower needs "
                f"vision_feature_select_strategy {kind.strategy!r}"
            )
        self.patch_size = vision.patch_size
        self.configs = (vision, pixels, config)

        feature_layers = vision.feature_layers(config.vision_feature_layer)
        self._backbone = kind.load(weights.under(*TOWER_PREFIXES), vision, pixels, feature_layers)
        inputs = vision.hidden_size * len(feature_layers)
        self._projector = load_projector(weights, config, inputs, model.family.embedding_width)

    def __call__(self, pieces: Sequence[Piece]) -> torch.Tensor:
        """-> (the patches of all pieces in reading order, the language model's width)"""
        return self._projector(self._backbone(pieces))
