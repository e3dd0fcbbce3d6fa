"""Qwen2-VL and Qwen2.5-VL. In most of the latter's blocks, attention stays inside a window."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from pydantic import NonNegativeInt, PositiveInt

from mmstitch.errors import SetupError
from mmstitch.models.checkpoint import Checkpoint, Config, parse_config
from mmstitch.models.model import Model
from mmstitch_encoder.towers.backbones.qwen import (
    NORM_EPS,
    PREFIXES,
    QwenConfig,
    QwenTower,
    block_names,
)
from mmstitch_encoder.towers.base import Piece
from mmstitch_encoder.towers.blocks import BlockShape, BlockStack
from mmstitch_encoder.towers.grids import window_order
from mmstitch_encoder.towers.layers import Norm, Projector
from mmstitch_encoder.towers.transfers import to_device
from mmstitch_encoder.weights import Weights


class _Qwen2Widths(Config):
    embed_dim: PositiveInt = 1280  # its hidden_size is the language model's
    mlp_ratio: PositiveInt = 4


class _Qwen2Config(QwenConfig):
    hidden_act: str = "quick_gelu"


class _Qwen25Config(_Qwen2Config):
    hidden_size: PositiveInt = 3584
    intermediate_size: PositiveInt = 3420
    hidden_act: str = "silu"
    window_size: PositiveInt = 112  # in pixels
    fullatt_block_indexes: tuple[NonNegativeInt, ...] = (7, 15, 23, 31)


class Qwen2Tower(QwenTower):
    def __init__(self, model: Model, weights: Weights) -> None:
        config, visual = _read_config(model.checkpoint), weights.under(*PREFIXES)
        super().__init__(model, visual, config, bias=False)
        width, depth = config.hidden_size, config.num_hidden_layers
        heads, mlp_width = config.num_attention_heads, config.intermediate_size
        names = block_names("fc1", "fc2")
        shape = BlockShape(width, heads, mlp_width, config.hidden_act, "layer", NORM_EPS)
        self._window, windowed = 0, set[int]()
        if isinstance(config, _Qwen25Config):
            names = block_names("gate_proj", "up_proj", "down_proj")
            shape = replace(shape, norm="rms", gated=True)
            # In patches, and a whole number of cells.
            self._window = config.window_size // (self.patch_size * self.merge) * self.merge
            windowed = set(range(depth)).difference(config.fullatt_block_indexes)
            if not self._window:
                raise SetupError(f"the window_size {config.window_size} is less than one cell")
        self._blocks = BlockStack(visual, names, shape, [depth], windowed)

        merger, merged = visual.under("merger."), width * self.merge**2
        self._norm = Norm.load(merger, "ln_q", shape.norm, width, NORM_EPS)
        outputs = model.family.embedding_width
        self._projector = Projector.load(
            merger, ("mlp.0", "mlp.2"), merged, outputs, "gelu", bias=True, hidden=merged
        )

    def encode(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        x, angles = self.patches(pieces), self.angles(pieces)
        segments = [piece.patches for piece in pieces]
        if self._window:
            order, windows = window_order(pieces, self._window)
            there = to_device(order, x.device)
            states = self._blocks(x[there], segments, angles[order], windows)
            x = x.index_copy_(0, there, states)
        else:
            x = self._blocks(x, segments, angles)
        return self.unpack(self._projector(self.cells(self._norm(x), pieces)), pieces)


def _read_config(checkpoint: Checkpoint) -> _Qwen2Config:
    if checkpoint.config["model_type"] == "qwen2_5_vl":
        return checkpoint.parse(_Qwen25Config, "vision_config")
    given = checkpoint.parse(_Qwen2Widths, "vision_config")
    widths = {
        "hidden_size": given.embed_dim,
        "intermediate_size": given.embed_dim * given.mlp_ratio,
    }
    values = checkpoint.section("vision_config") | widths
    return parse_config(_Qwen2Config, values, "config.json: vision_config")


load = Qwen2Tower
