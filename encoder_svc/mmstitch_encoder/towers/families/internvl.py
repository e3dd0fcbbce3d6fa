"""InternVL: InternViT over each tile, a merge of squares of patches, and a two-layer projector."""

from collections.abc import Sequence
from typing import Literal, cast

import torch
from pydantic import PositiveInt

from mmstitch.models.facts import DigestedConfig, Facts
from mmstitch.models.families.internvl import InternVlGeometry, SquareSide
from mmstitch.models.model import Model
from mmstitch.types.layout import Grid, Layout, Size
from mmstitch_encoder.picture import Picture
from mmstitch_encoder.towers.backbones.base import BackboneConfig
from mmstitch_encoder.towers.backbones.llava import PROJECTOR_PREFIXES, TOWER_PREFIXES
from mmstitch_encoder.towers.base import Tower
from mmstitch_encoder.towers.nn.blocks import Block, BlockStack, PackedBatch
from mmstitch_encoder.towers.nn.grids import merge_squares
from mmstitch_encoder.towers.nn.linear import Linear
from mmstitch_encoder.towers.nn.mlp import Mlp
from mmstitch_encoder.towers.nn.normed_attention import NormedAttention, QkNorm
from mmstitch_encoder.towers.nn.norms import LayerNorm, RmsNorm
from mmstitch_encoder.towers.nn.patches import ClipPixelConfig, PatchProjection
from mmstitch_encoder.towers.nn.positions import StretchedPositions
from mmstitch_encoder.towers.piece import Piece
from mmstitch_encoder.weights import Weights

# Constants of the reference.
_QK_NORM_EPS = 1e-6
_PROJECTOR_NORM_EPS = 1e-5


class _InternVitConfig(BackboneConfig):
    facts = BackboneConfig.facts.plus(
        "image_size",
        "hidden_act",
        "norm_type",
        "layer_norm_eps",
        "attention_bias",
        "use_qk_norm",
        "use_absolute_position_embeddings",
        "use_mean_pooling",
    )

    hidden_size: PositiveInt = 1024
    intermediate_size: PositiveInt = 4096
    num_hidden_layers: PositiveInt = 24
    num_attention_heads: PositiveInt = 16
    patch_size: SquareSide = 14
    image_size: SquareSide = 448
    hidden_act: str = "gelu"
    norm_type: Literal["layer_norm", "rms_norm"] = "layer_norm"
    layer_norm_eps: float = 1e-6
    attention_bias: bool = False
    use_qk_norm: bool = False
    use_absolute_position_embeddings: bool = True
    use_mean_pooling: bool = True  # its only effect is that the last layer is not normalised


class _InternVlProjectorConfig(DigestedConfig):
    facts = Facts(
        always=("vision_feature_layer", "projector_hidden_act"),
        left_out=("vision_feature_select_strategy",),
    )

    vision_feature_layer: int = -1
    vision_feature_select_strategy: Literal["default"] = "default"  # the class token is dropped
    projector_hidden_act: str = "gelu"


class InternVitBlock(Block):
    """InternViT's block, which scales each channel of what it adds (layer scale)."""

    def __init__(self, weights: Weights, config: _InternVitConfig) -> None:
        width = config.hidden_size
        norm = RmsNorm if config.norm_type == "rms_norm" else LayerNorm
        super().__init__(
            attention_norm=norm.load(weights, "layernorm_before", width, config.layer_norm_eps),
            mlp_norm=norm.load(weights, "layernorm_after", width, config.layer_norm_eps),
            attention=_load_attention(weights.under("attention."), config),
            mlp=Mlp(
                weights,
                up="mlp.fc1",
                down="mlp.fc2",
                inputs=width,
                hidden=config.intermediate_size,
                outputs=width,
                activation=config.hidden_act,
                bias=True,
            ),
        )
        self._attention_scale = weights.take("lambda_1", width)
        self._mlp_scale = weights.take("lambda_2", width)

    def attend(self, x: torch.Tensor, batch: PackedBatch) -> torch.Tensor:
        return super().attend(x, batch).mul_(self._attention_scale)

    def feed_forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().feed_forward(x).mul_(self._mlp_scale)


def _load_attention(weights: Weights, config: _InternVitConfig) -> NormedAttention:
    width = config.hidden_size
    heads = config.num_attention_heads
    norm = None
    if config.use_qk_norm:  # over all of a token's heads together
        scales = [weights.take(f"{name}_norm.weight", width) for name in "qk"]
        norm = QkNorm(torch.stack(scales).view(2, heads, -1), _QK_NORM_EPS)
    names = ("q_proj", "k_proj", "v_proj")
    return NormedAttention(
        qkv=Linear.load(
            weights, *names, inputs=width, outputs=3 * width, bias=config.attention_bias
        ),
        out=Linear.load(weights, "projection_layer", inputs=width, outputs=width, bias=True),
        heads=heads,
        norm=norm,
    )


def _load_positions(weights: Weights, config: _InternVitConfig, side: int) -> torch.Tensor:
    """-> (1 + side * side, width): the class token's position, and then the patches'."""
    trained_side = config.image_size // config.patch_size
    shape = (1, 1 + trained_side**2, config.hidden_size)
    table = weights.take("embeddings.position_embeddings", *shape)[0]
    if side == trained_side:
        return table
    stretched = StretchedPositions(table[1:], "bicubic").over(Grid(side, side))
    return torch.cat([table[:1], stretched.to(table.dtype)])


class InternVlTower(Tower):
    """InternVL's tower and projector."""

    video_pixel_config = ClipPixelConfig

    def __init__(self, model: Model, weights: Weights) -> None:
        geometry = cast(InternVlGeometry, model.family.geometry)
        vision = model.checkpoint.parse(_InternVitConfig, "vision_config")
        pixels = model.checkpoint.parse_image_config(ClipPixelConfig)
        config = model.checkpoint.parse(_InternVlProjectorConfig)
        super().__init__(
            patch_size=vision.patch_size, configs=(vision, pixels, config), merge=geometry.merge
        )
        self._tile = geometry.tile
        self._resample = pixels.resample
        width = vision.hidden_size

        tower = weights.under(*TOWER_PREFIXES)
        self._patches = PatchProjection.load(
            tower,
            "embeddings.patch_embeddings.projection",
            width,
            self.patch_size,
            pixels,
            bias=True,
        )
        self._class_token = tower.take("embeddings.cls_token", 1, 1, width)
        self._positions = None
        if vision.use_absolute_position_embeddings:
            self._positions = _load_positions(tower, vision, geometry.side)

        def load_block(index: int) -> Block:
            return InternVitBlock(tower.under(f"encoder.layer.{index}."), vision)

        feature_layers = vision.feature_layers(config.vision_feature_layer)
        self._blocks = BlockStack(load_block, feature_layers, vision.head_width)
        self._last_norm = None
        # The reference normalises the last layer only when the config calls it -1.
        if config.vision_feature_layer == -1 and not vision.use_mean_pooling:
            self._last_norm = LayerNorm.load(tower, "layernorm", width, vision.layer_norm_eps)

        projector = weights.under(*PROJECTOR_PREFIXES)
        cell_width = width * self.merge**2
        self._cell_norm = LayerNorm.load(projector, "layer_norm", cell_width, _PROJECTOR_NORM_EPS)
        self._projector = Mlp(
            projector,
            up="linear_1",
            down="linear_2",
            inputs=cell_width,
            hidden=model.family.embedding_width,
            outputs=model.family.embedding_width,
            activation=config.projector_hidden_act,
            bias=True,
        )

    def split(self, picture: Picture, layout: Layout) -> list[Piece]:
        tiles = self.tiles(picture.resize(layout.canvas, self._resample), self._tile)
        if len(tiles) == 1:
            return tiles
        whole = picture.resize(Size(self._tile, self._tile), self._resample)
        return [*tiles, self.piece(whole)]

    def encode(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        features = self._features(pieces)
        if self._last_norm:
            features = self._last_norm(features)
        cells = merge_squares(features, pieces, self.merge, channel_first=False)
        return self.unpack(self._projector(self._cell_norm(cells)), pieces)

    def _features(self, pieces: Sequence[Piece]) -> torch.Tensor:
        """-> (patches, width). A class token goes ahead of each tile's patches, and is dropped."""
        count = len(pieces)
        patches = self._patches(pieces).unflatten(0, (count, -1))
        x = torch.cat([self._class_token.expand(count, 1, -1), patches], dim=1)
        if self._positions is not None:
            x += self._positions
        features = self._blocks(x.flatten(0, 1), [x.shape[1]] * count)
        return features.view_as(x)[:, 1:].flatten(0, 1)


load = InternVlTower
