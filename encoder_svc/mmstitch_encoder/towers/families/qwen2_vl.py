"""Qwen2-VL and Qwen2.5-VL. In most of the latter's blocks, attention stays inside a window."""

from collections.abc import Sequence

import torch
from pydantic import NonNegativeInt, PositiveInt

from mmstitch.errors import SetupError
from mmstitch.models.checkpoint import Checkpoint, ConfigSection, parse_config
from mmstitch.models.model import Model
from mmstitch_encoder.towers.backbones.qwen import (
    NORM_EPS,
    PREFIXES,
    QwenBlock,
    QwenConfig,
    QwenTower,
    load_attention,
    load_merger,
)
from mmstitch_encoder.towers.base import Tower
from mmstitch_encoder.towers.nn.attention import Segments
from mmstitch_encoder.towers.nn.blocks import Block, BlockStack, PackedBatch
from mmstitch_encoder.towers.nn.grids import window_order
from mmstitch_encoder.towers.nn.mlp import GatedMlp
from mmstitch_encoder.towers.nn.norms import LayerNorm, RmsNorm
from mmstitch_encoder.towers.piece import Piece
from mmstitch_encoder.transfers import to_device
from mmstitch_encoder.weights import Weights


class _Qwen2Widths(ConfigSection):
    embed_dim: PositiveInt = 1280  # its hidden_size is the language model's
    mlp_ratio: PositiveInt = 4


class _Qwen25VisionConfig(QwenConfig):
    facts = QwenConfig.facts.plus("window_size", "fullatt_block_indexes")

    hidden_size: PositiveInt = 3584
    intermediate_size: PositiveInt = 3420
    hidden_act: str = "silu"
    window_size: PositiveInt = 112  # in pixels
    fullatt_block_indexes: tuple[NonNegativeInt, ...] = (7, 15, 23, 31)


class Qwen2Tower(QwenTower):
    """Qwen2-VL's tower and merger."""

    def __init__(self, model: Model, weights: Weights) -> None:
        config = _read_qwen2_config(model.checkpoint)
        visual = weights.under(*PREFIXES)
        super().__init__(model, visual, config, bias=False)

        def load_block(index: int) -> Block:
            return QwenBlock(visual.under(f"blocks.{index}."), config, up="mlp.fc1", down="mlp.fc2")

        self._blocks = BlockStack(load_block, [config.num_hidden_layers], config.head_width)
        merger = visual.under("merger.")
        self._norm = LayerNorm.load(merger, "ln_q", config.hidden_size, NORM_EPS)
        self._merger = load_merger(
            merger,
            up="mlp.0",
            down="mlp.2",
            cell_width=self.cell_width,
            outputs=model.family.embedding_width,
        )

    def encode(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        x = self.patches(pieces)
        x = self._blocks(x, [piece.patches for piece in pieces], self.angles(pieces))
        cells = self.cells(self._norm(x), pieces)
        return self.unpack(self._merger(cells), pieces)


class Qwen25Block(Block):
    """Qwen2.5-VL's block: RMSNorm, biases, and a gated MLP. It attends across a whole piece."""

    def __init__(self, weights: Weights, config: QwenConfig) -> None:
        width = config.hidden_size
        super().__init__(
            attention_norm=RmsNorm.load(weights, "norm1", width, NORM_EPS),
            mlp_norm=RmsNorm.load(weights, "norm2", width, NORM_EPS),
            attention=load_attention(weights, config),
            mlp=GatedMlp(
                weights,
                gate_up=("mlp.gate_proj", "mlp.up_proj"),
                down="mlp.down_proj",
                width=width,
                hidden=config.intermediate_size,
                activation=config.hidden_act,
                bias=True,
            ),
        )


class Qwen25WindowBlock(Qwen25Block):
    """The same block, attending only within windows."""

    def segments(self, batch: PackedBatch) -> Segments:
        return batch.windows


class Qwen25Tower(QwenTower):
    """Qwen2.5-VL's tower and merger."""

    def __init__(self, model: Model, weights: Weights) -> None:
        config = model.checkpoint.parse(_Qwen25VisionConfig, "vision_config")
        visual = weights.under(*PREFIXES)
        super().__init__(model, visual, config, bias=False)
        cells_across_window = config.window_size // (self.patch_size * self.merge)
        if not cells_across_window:
            raise SetupError(f"config.json: window_size {config.window_size} is less than one cell")
        self._window_side = cells_across_window * self.merge  # in patches

        def load_block(index: int) -> Block:
            kind = Qwen25Block if index in config.fullatt_block_indexes else Qwen25WindowBlock
            return kind(visual.under(f"blocks.{index}."), config)

        self._blocks = BlockStack(load_block, [config.num_hidden_layers], config.head_width)
        merger = visual.under("merger.")
        self._norm = RmsNorm.load(merger, "ln_q", config.hidden_size, NORM_EPS)
        self._merger = load_merger(
            merger,
            up="mlp.0",
            down="mlp.2",
            cell_width=self.cell_width,
            outputs=model.family.embedding_width,
        )

    def encode(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        x = self.patches(pieces)
        # The blocks take each window's patches together. Afterwards they return to reading order.
        order, window_lengths = window_order(pieces, self._window_side)
        angles = self.angles(pieces)[order]
        order = to_device(order, x.device)
        by_window = self._blocks(
            x[order], [piece.patches for piece in pieces], angles, window_lengths
        )
        x.index_copy_(0, order, by_window)
        cells = self.cells(self._norm(x), pieces)
        return self.unpack(self._merger(cells), pieces)


def _read_qwen2_config(checkpoint: Checkpoint) -> QwenConfig:
    """Qwen2-VL names its widths in its own way."""
    given = checkpoint.parse(_Qwen2Widths, "vision_config")
    widths = {
        "hidden_size": given.embed_dim,
        "intermediate_size": given.embed_dim * given.mlp_ratio,
    }
    values = checkpoint.section("vision_config") | widths
    return parse_config(QwenConfig, values, "config.json: vision_config")


def load(model: Model, weights: Weights) -> Tower:
    if model.checkpoint.config["model_type"] == "qwen2_5_vl":
        return Qwen25Tower(model, weights)
    return Qwen2Tower(model, weights)
