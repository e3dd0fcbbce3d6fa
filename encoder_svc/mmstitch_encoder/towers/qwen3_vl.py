"""Qwen3-VL and Qwen3.5: learned positions stretched over the picture, and DeepStack's levels."""

import math
from collections.abc import Sequence

import torch
from pydantic import Field, PositiveInt
from torch.nn import functional

from mmstitch.errors import SetupError
from mmstitch.models.families.qwen3_vl import deepstack_blocks
from mmstitch.models.model import Model
from mmstitch.types.layout import Grid
from mmstitch_encoder.towers.backbones.qwen import (
    NORM_EPS,
    PREFIXES,
    QwenConfig,
    QwenTower,
    block_names,
)
from mmstitch_encoder.towers.base import Piece
from mmstitch_encoder.towers.blocks import BlockShape, BlockStack
from mmstitch_encoder.towers.layers import Norm, Projector
from mmstitch_encoder.weights import Weights


class _VisionConfig(QwenConfig):
    num_hidden_layers: PositiveInt = Field(27, validation_alias="depth")
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 4304
    patch_size: PositiveInt = 16
    hidden_act: str = "gelu_pytorch_tanh"
    num_position_embeddings: PositiveInt = 2304
    deepstack_visual_indexes: tuple[int, ...] = ()


class Qwen3Tower(QwenTower):
    def __init__(self, model: Model, weights: Weights) -> None:
        deep, visual = deepstack_blocks(model.checkpoint), weights.under(*PREFIXES)
        config = model.checkpoint.parse(_VisionConfig, "vision_config")
        config = config.model_copy(update={"deepstack_visual_indexes": deep})
        super().__init__(model, visual, config, bias=True)
        width, depth = config.hidden_size, config.num_hidden_layers
        if deep != tuple(block for block in range(depth) if block in deep):
            raise SetupError(
                f"deepstack_visual_indexes must rise and stay under {depth}, not be {list(deep)}"
            )

        side = math.isqrt(config.num_position_embeddings)
        table = visual.take("pos_embed.weight", config.num_position_embeddings, width)
        # (1, width, side, side), with the channels last in memory
        self._positions = table[: side**2].float().view(1, side, side, width).permute(0, 3, 1, 2)
        heads, mlp_width = config.num_attention_heads, config.intermediate_size
        shape = BlockShape(width, heads, mlp_width, config.hidden_act, "layer", NORM_EPS)
        taps = [depth, *(block + 1 for block in deep)]
        self._blocks = BlockStack(visual, block_names("linear_fc1", "linear_fc2"), shape, taps)

        merged, outputs = width * self.merge**2, model.family.embedding_width // len(taps)

        def merger(name: str, normed: int) -> tuple[Norm, Projector]:
            own, names = visual.under(name), ("linear_fc1", "linear_fc2")
            return (
                Norm.load(own, "norm", "layer", normed, NORM_EPS),
                Projector.load(own, names, merged, outputs, "gelu", bias=True, hidden=merged),
            )

        # The last state is normed patch by patch, and the earlier ones cell by cell.
        self._mergers = [merger("merger.", width)]
        self._mergers += [merger(f"deepstack_merger_list.{i}.", merged) for i in range(len(deep))]

    def encode(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        x, segments = self.patches(pieces), [piece.patches for piece in pieces]
        for piece, own in zip(pieces, torch.split(x, segments), strict=True):
            own += self._stretched(piece.grid)
        states = self._blocks(x, segments, self.angles(pieces)).chunk(len(self._mergers), dim=1)
        levels = []
        for state, (norm, project) in zip(states, self._mergers, strict=True):
            cells = self.cells(state, pieces)
            levels.append(project(norm(cells.view(-1, len(norm.weight))).view_as(cells)))
        return self.unpack(torch.cat(levels, dim=1), pieces)

    def _stretched(self, grid: Grid) -> torch.Tensor:
        planes = functional.interpolate(self._positions, grid, mode="bilinear", align_corners=True)
        positions: torch.Tensor = planes[0].flatten(1).T
        return positions


load = Qwen3Tower
