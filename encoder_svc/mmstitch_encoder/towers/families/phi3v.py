"""Phi-3 and Phi-3.5 vision: CLIP over each tile, a 2 by 2 merge, a two-layer projector."""

from collections.abc import Sequence
from typing import Literal

import torch
from PIL import Image
from pydantic import PositiveInt
from torch.nn import functional

from mmstitch.models.facts import DigestedConfig, Facts
from mmstitch.models.families.phi3v import CELLS, MERGE, PATCH, TILE
from mmstitch.models.model import Model
from mmstitch.types.layout import Layout, RowRole, Size
from mmstitch_encoder.picture import Picture
from mmstitch_encoder.towers.backbones.vit import Clip, ClipConfig
from mmstitch_encoder.towers.base import Tower
from mmstitch_encoder.towers.nn.grids import merge_squares, tile_map
from mmstitch_encoder.towers.nn.mlp import Mlp
from mmstitch_encoder.towers.nn.patches import ClipPixelConfig
from mmstitch_encoder.towers.piece import Piece
from mmstitch_encoder.weights import Weights

# Constants of the reference.
_WHITE = 255
_HEAD_WIDTH = 64
_VIT_L_WIDTH = 1024
_VIT_L_BLOCKS = 24


class _Phi3FeatureConfig(DigestedConfig):
    facts = Facts(always=("name", "image_dim_out", "layer_idx", "type_feature"))

    name: Literal["clip_vision_model"]
    image_dim_out: PositiveInt
    layer_idx: int = -2
    type_feature: Literal["patch"] = "patch"


class Phi3Tower(Tower):
    """The tower, projector and separator rows of Phi-3 and Phi-3.5 vision."""

    def __init__(self, model: Model, weights: Weights) -> None:
        config = model.checkpoint.parse(_Phi3FeatureConfig, "img_processor")
        pixels = model.checkpoint.parse_image_config(ClipPixelConfig)
        root = weights.under("model.vision_embed_tokens.")
        tower = root.under("img_processor.vision_model.", "img_processor.")
        vision = _clip_config(tower, config.image_dim_out)
        self._backbone = Clip(tower, vision, pixels, vision.feature_layers(config.layer_idx))

        cell_width = config.image_dim_out * MERGE**2
        outputs = model.family.embedding_width
        self._projector = Mlp(
            root,
            up="img_projection.0",
            down="img_projection.2",
            inputs=cell_width,
            hidden=outputs,
            outputs=outputs,
            activation="gelu",
            bias=True,
        )
        # Despite their names, sub_GN ends the lines of both views and glb_GN stands between them.
        separators = {
            RowRole.NEWLINE: self._projector(root.take("sub_GN", 1, 1, 1, cell_width)),
            RowRole.SEPARATOR: self._projector(root.take("glb_GN", 1, 1, cell_width)),
        }
        super().__init__(
            patch_size=PATCH, configs=(config, vision, pixels), merge=MERGE, separators=separators
        )

    def split(self, picture: Picture, layout: Layout) -> list[Piece]:
        bilinear = Image.Resampling.BILINEAR
        if picture.size.width < picture.size.height:
            # Pillow rounds between its two passes, and the reference resizes it on its side.
            sideways = Size(layout.content.height, layout.content.width)
            content = picture.transpose().resize(sideways, bilinear).transpose()
        else:
            content = picture.resize(layout.content, bilinear)
        canvas = content.centre_on(layout.canvas, _WHITE)
        # The reference shrinks the normalised canvas, without antialiasing, rounding or clamping.
        # That is linear, so it may come before the normalisation.
        planes = canvas.to_tensor().permute(2, 0, 1)[None].float()
        whole = functional.interpolate(planes, (TILE, TILE), mode="bicubic")[0].permute(1, 2, 0)
        return [*self.tiles(canvas, TILE), self.piece(whole.contiguous())]

    def encode(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        features = self._backbone(pieces)
        cells = merge_squares(features, pieces, MERGE, channel_first=False)
        return self.unpack(self._projector(cells), pieces)

    def order(self, layout: Layout, row_count: int) -> torch.Tensor:
        """The canvas's rows line by line, then the whole view's."""
        cells = tile_map(layout.grids["tiles"], CELLS).flatten()
        return torch.cat([cells, torch.arange(len(cells), row_count)])


def _clip_config(tower: Weights, width: int) -> ClipConfig:
    """config.json does not describe the tower, so its sizes come from its tensors."""
    # A released tower keeps its depth even if its last, unused block was left out of the files.
    blocks = _VIT_L_BLOCKS if width == _VIT_L_WIDTH else tower.count("encoder.layers.")
    return ClipConfig(
        hidden_size=width,
        intermediate_size=tower.shape("encoder.layers.0.mlp.fc1.weight")[0],
        num_hidden_layers=blocks,
        num_attention_heads=max(1, width // _HEAD_WIDTH),
        image_size=TILE,
        patch_size=PATCH,
    )


load = Phi3Tower
