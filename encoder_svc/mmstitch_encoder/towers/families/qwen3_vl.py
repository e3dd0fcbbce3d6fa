"""Qwen3-VL and Qwen3.5: learned positions stretched over the image, and DeepStack's levels."""

import math
from collections.abc import Sequence

import torch
from pydantic import Field, PositiveInt
from torch.nn import functional

from mmstitch.errors import SetupError
from mmstitch.models.checkpoint import Checkpoint
from mmstitch.models.families.qwen3_vl import deepstack_blocks
from mmstitch.models.model import Model
from mmstitch.types.layout import Grid
from mmstitch_encoder.towers.backbones.qwen import (
    NORM_EPS,
    PREFIXES,
    QwenBlock,
    QwenConfig,
    QwenTower,
    load_merger,
)
from mmstitch_encoder.towers.nn.blocks import Block, BlockStack
from mmstitch_encoder.towers.nn.norms import LayerNorm
from mmstitch_encoder.towers.nn.patches import PixelConfig
from mmstitch_encoder.towers.piece import Piece
from mmstitch_encoder.weights import Weights


class _Qwen3VisionConfig(QwenConfig):
    facts = QwenConfig.facts.plus("num_position_embeddings", "deepstack_visual_indexes")

    num_hidden_layers: PositiveInt = Field(27, validation_alias="depth")
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 4304
    patch_size: PositiveInt = 16
    hidden_act: str = "gelu_pytorch_tanh"
    num_position_embeddings: PositiveInt = 2304
    deepstack_visual_indexes: tuple[int, ...] = ()


class _Qwen3Merger:
    """The projector of one level. Its norm spans `norm_width` values: a patch's, or a cell's."""

    def __init__(self, weights: Weights, *, norm_width: int, cell_width: int, outputs: int) -> None:
        self._norm_width = norm_width
        self._norm = LayerNorm.load(weights, "norm", norm_width, NORM_EPS)
        self._mlp = load_merger(
            weights, up="linear_fc1", down="linear_fc2", cell_width=cell_width, outputs=outputs
        )

    def __call__(self, cells: torch.Tensor) -> torch.Tensor:
        """(cells, cell width) -> (cells, outputs)"""
        normed = self._norm(cells.view(-1, self._norm_width))
        return self._mlp(normed.view_as(cells))


class Qwen3Tower(QwenTower):
    """The tower of Qwen3-VL and Qwen3.5, with a merger for each level of its rows."""

    video_pixel_config = PixelConfig

    def __init__(self, model: Model, weights: Weights) -> None:
        config = _read_config(model.checkpoint)
        visual = weights.under(*PREFIXES)
        super().__init__(model, visual, config, bias=True)
        width = config.hidden_size

        side = math.isqrt(config.num_position_embeddings)
        table = visual.take("pos_embed.weight", config.num_position_embeddings, width)
        # (1, width, side, side), with the channels last in memory
        self._positions = table[: side**2].float().view(1, side, side, width).permute(0, 3, 1, 2)

        def load_block(index: int) -> Block:
            own = visual.under(f"blocks.{index}.")
            return QwenBlock(own, config, up="mlp.linear_fc1", down="mlp.linear_fc2")

        deepstack_layers = [block + 1 for block in config.deepstack_visual_indexes]
        feature_layers = [config.num_hidden_layers, *deepstack_layers]
        self._blocks = BlockStack(load_block, feature_layers, config.head_width)

        level_width = model.family.embedding_width // len(feature_layers)

        def merger(prefix: str, norm_width: int) -> _Qwen3Merger:
            return _Qwen3Merger(
                visual.under(prefix),
                norm_width=norm_width,
                cell_width=self.cell_width,
                outputs=level_width,
            )

        # The last layer is normed patch by patch, and DeepStack's layers cell by cell.
        self._mergers = [merger("merger.", width)]
        for index in range(len(deepstack_layers)):
            self._mergers.append(merger(f"deepstack_merger_list.{index}.", self.cell_width))

    def encode(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        x = self.patches(pieces)
        lengths = [piece.patches for piece in pieces]
        for piece, tokens in zip(pieces, torch.split(x, lengths), strict=True):
            tokens += self._positions_for(piece.grid)
        features = self._blocks(x, lengths, self.angles(pieces))
        by_layer = features.chunk(len(self._mergers), dim=1)
        levels = [
            merger(self.cells(layer, pieces))
            for layer, merger in zip(by_layer, self._mergers, strict=True)
        ]
        return self.unpack(torch.cat(levels, dim=1), pieces)

    def _positions_for(self, grid: Grid) -> torch.Tensor:
        """The table of positions, stretched over a grid: (patches, width)."""
        planes = functional.interpolate(self._positions, grid, mode="bilinear", align_corners=True)
        positions: torch.Tensor = planes[0].flatten(1).T
        return positions


def _read_config(checkpoint: Checkpoint) -> _Qwen3VisionConfig:
    config = checkpoint.parse(_Qwen3VisionConfig, "vision_config")
    blocks = deepstack_blocks(checkpoint)
    depth = config.num_hidden_layers
    if blocks != tuple(block for block in range(depth) if block in blocks):
        raise SetupError(
            f"config.json: deepstack_visual_indexes must rise and stay under {depth}, "
            f"not be {list(blocks)}"
        )
    return config.model_copy(update={"deepstack_visual_indexes": blocks})


load = Qwen3Tower
