"""LLaVA-NeXT and Granite Vision 3: one or more feature layers of each tile, over any backbone."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch

from mmstitch.errors import SetupError
from mmstitch.models.families.llava_next import LlavaNextGeometry
from mmstitch.models.model import Model
from mmstitch.types.layout import Layout, RowRole, Size
from mmstitch_encoder.picture import Picture
from mmstitch_encoder.towers.backbones.base import Backbone, BackboneConfig
from mmstitch_encoder.towers.backbones.llava import TOWER_PREFIXES, ProjectorConfig, load_projector
from mmstitch_encoder.towers.backbones.pixtral import Pixtral, PixtralConfig
from mmstitch_encoder.towers.backbones.vit import Clip, ClipConfig, Siglip, SiglipConfig
from mmstitch_encoder.towers.base import Tower
from mmstitch_encoder.towers.nn.grids import tile_map
from mmstitch_encoder.towers.nn.patches import ClipPixelConfig
from mmstitch_encoder.towers.piece import Piece
from mmstitch_encoder.weights import Weights

_BLACK = 0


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


class LlavaNextTower(Tower):
    """The tower, projector and newline row of LLaVA-NeXT and Granite Vision 3."""

    def __init__(self, model: Model, weights: Weights) -> None:
        checkpoint = model.checkpoint
        self._geometry = cast(LlavaNextGeometry, model.family.geometry)
        name = checkpoint.section("vision_config").get("model_type", "clip_vision_model")
        if name not in _BACKBONES:
            raise SetupError(f"unsupported tower {name!r}; supported: {', '.join(_BACKBONES)}")
        kind = _BACKBONES[name]
        vision = checkpoint.parse(kind.config, "vision_config")
        pixels = checkpoint.parse_image_config(ClipPixelConfig)
        config = checkpoint.parse(ProjectorConfig)
        if config.vision_feature_select_strategy != kind.strategy:
            raise SetupError(
                f"a {name} tower needs vision_feature_select_strategy {kind.strategy!r}"
            )
        self._resample = pixels.resample

        feature_layers = vision.feature_layers(config.vision_feature_layer)
        self._backbone = kind.load(weights.under(*TOWER_PREFIXES), vision, pixels, feature_layers)
        inputs = vision.hidden_size * len(feature_layers)
        outputs = model.family.embedding_width
        self._projector = load_projector(weights, config, inputs, outputs)
        root = weights.under("model.") if weights.has("model.image_newline") else weights
        newline = root.take("image_newline", outputs)
        super().__init__(
            patch_size=vision.patch_size,
            configs=(vision, pixels, config),
            separators={RowRole.NEWLINE: newline},
        )

    def split(self, picture: Picture, layout: Layout) -> list[Piece]:
        tile = self._geometry.tile
        whole = self.piece(picture.resize(Size(tile, tile), self._resample))
        content = picture.resize(layout.content, self._resample)
        canvas = content.centre_on(layout.canvas, _BLACK)
        return [whole, *self.tiles(canvas, tile)]

    def encode(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        features = self._backbone(pieces)
        return self.unpack(self._projector(features), pieces)

    def order(self, layout: Layout, row_count: int) -> torch.Tensor:
        """The whole view's rows, then the canvas's line by line, without those of its padding."""
        side = self._geometry.side
        cells = layout.grids["cells"]
        canvas = tile_map(layout.grids["tiles"], side) + side**2
        top = (canvas.shape[0] - cells.rows) // 2
        left = (canvas.shape[1] - cells.columns) // 2
        unpadded = canvas[top : top + cells.rows, left : left + cells.columns]
        return torch.cat([torch.arange(side**2), unpadded.flatten()])


load = LlavaNextTower
