"""LLaVA-NeXT and Granite Vision 3: one or more feature layers of each tile, over any backbone."""

from collections.abc import Callable, Sequence
from typing import cast

import torch

from mmstitch.errors import SetupError
from mmstitch.models.families.llava_next import LlavaNextGeometry
from mmstitch.models.model import Model
from mmstitch.types.layout import Layout, RowRole, Size
from mmstitch_encoder.picture import Picture
from mmstitch_encoder.towers.backbones.base import Backbone, BackboneConfig
from mmstitch_encoder.towers.backbones.pixtral import Pixtral, PixtralConfig
from mmstitch_encoder.towers.backbones.vit import Clip, ClipConfig, Siglip, SiglipConfig
from mmstitch_encoder.towers.base import Piece, Tower
from mmstitch_encoder.towers.grids import tile_map
from mmstitch_encoder.towers.llava_projector import TOWER_PREFIXES, ProjectorConfig, load_projector
from mmstitch_encoder.towers.patches import ClipPixelConfig
from mmstitch_encoder.weights import Weights

# By vision_config's model_type. The strategy is the one that leaves a row for each patch.
_BACKBONES: dict[str, tuple[Callable[..., Backbone], type[BackboneConfig], str]] = {
    "clip_vision_model": (Clip, ClipConfig, "default"),
    "siglip_vision_model": (Siglip, SiglipConfig, "full"),
    "pixtral": (Pixtral, PixtralConfig, "full"),
}
_BLACK = 0


class LlavaNextTower(Tower):
    def __init__(self, model: Model, weights: Weights) -> None:
        checkpoint, width = model.checkpoint, model.family.embedding_width
        self._geometry = cast(LlavaNextGeometry, model.family.geometry)
        kind = checkpoint.section("vision_config").get("model_type", "clip_vision_model")
        if kind not in _BACKBONES:
            raise SetupError(f"unsupported tower {kind!r}; supported: {', '.join(_BACKBONES)}")
        backbone, vision_config, strategy = _BACKBONES[kind]
        vision = checkpoint.parse(vision_config, "vision_config")
        pixels = checkpoint.parse_image_config(ClipPixelConfig)
        config = checkpoint.parse(ProjectorConfig)
        if config.vision_feature_select_strategy != strategy:
            raise SetupError(f"a {kind} tower needs vision_feature_select_strategy {strategy!r}")
        self._resample = pixels.resample

        taps = vision.taps(config.vision_feature_layer)
        self._backbone = backbone(weights.under(*TOWER_PREFIXES), vision, pixels, taps)
        self._projector = load_projector(weights, config, vision.hidden_size * len(taps), width)
        root = weights.under("model.") if weights.has("model.image_newline") else weights
        newline = root.take("image_newline", width)
        super().__init__(vision.patch_size, (vision, pixels, config), {RowRole.NEWLINE: newline})

    def split(self, picture: Picture, layout: Layout) -> list[Piece]:
        tile = self._geometry.tile
        whole = self.piece(picture.resize(Size(tile, tile), self._resample))
        content = picture.resize(layout.content, self._resample)
        canvas = content.centre_on(layout.canvas, _BLACK)
        return [whole, *self.tiles(canvas, tile)]

    def encode(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        return self.unpack(self._projector(self._backbone(pieces)), pieces)

    def order(self, layout: Layout, row_count: int) -> torch.Tensor:
        side, cells = self._geometry.side, layout.grids["cells"]
        full = tile_map(layout.grids["tiles"], side) + side**2
        top, left = (full.shape[0] - cells.rows) // 2, (full.shape[1] - cells.columns) // 2
        unpadded = full[top : top + cells.rows, left : left + cells.columns]
        return torch.cat([torch.arange(side**2), unpadded.flatten()])


load = LlavaNextTower
