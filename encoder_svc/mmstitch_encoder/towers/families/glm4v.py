"""GLM-4.xV and GLM-OCR: Qwen's patches and rotary positions, with a convolutional merge."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from pydantic import Field, PositiveInt
from torch.nn import functional

from mmstitch.errors import SetupError
from mmstitch.models.model import Model
from mmstitch_encoder.towers.backbones.base import require_plain_rope
from mmstitch_encoder.towers.backbones.qwen import PREFIXES, QwenConfig, QwenTower
from mmstitch_encoder.towers.base import Tower
from mmstitch_encoder.towers.nn.blocks import Attention, Block, BlockStack
from mmstitch_encoder.towers.nn.linear import Linear
from mmstitch_encoder.towers.nn.mlp import GatedMlp
from mmstitch_encoder.towers.nn.normed_attention import NormedAttention, QkNorm
from mmstitch_encoder.towers.nn.norms import LayerNorm, RmsNorm
from mmstitch_encoder.towers.nn.positions import StretchedPositions
from mmstitch_encoder.towers.piece import Piece
from mmstitch_encoder.weights import Weights

_PROJECTOR_NORM_EPS = 1e-5  # a constant of the reference


class _Glm4vVisionConfig(QwenConfig):
    facts = QwenConfig.facts.plus("out_hidden_size", "image_size", "attention_bias", "rms_norm_eps")

    num_hidden_layers: PositiveInt = Field(24, validation_alias="depth")
    num_attention_heads: PositiveInt = Field(12, validation_alias="num_heads")
    hidden_size: PositiveInt = 1536
    intermediate_size: PositiveInt = 13696
    out_hidden_size: PositiveInt = 4096
    image_size: PositiveInt = 336
    hidden_act: str = "silu"
    attention_bias: bool = False
    rms_norm_eps: float = 1e-5


class _GlmOcrVisionConfig(_Glm4vVisionConfig):
    num_attention_heads: PositiveInt = Field(16, validation_alias="num_heads")
    hidden_size: PositiveInt = 1024
    intermediate_size: PositiveInt = 4096
    out_hidden_size: PositiveInt = 1536
    attention_bias: bool = True


class GlmBlock(Block):
    """The block of both towers: RMSNorm and a gated MLP, around each one's own attention."""

    def __init__(
        self,
        weights: Weights,
        config: _Glm4vVisionConfig,
        attention: Attention,
        *,
        mlp_width: int,
        mlp_bias: bool,
    ) -> None:
        width = config.hidden_size
        super().__init__(
            attention_norm=RmsNorm.load(weights, "norm1", width, config.rms_norm_eps),
            mlp_norm=RmsNorm.load(weights, "norm2", width, config.rms_norm_eps),
            attention=attention,
            mlp=_load_gated_mlp(weights.under("mlp."), config, width, mlp_width, bias=mlp_bias),
        )


def _load_attention(
    weights: Weights, config: _Glm4vVisionConfig, norm: QkNorm | None, *, out_bias: bool
) -> NormedAttention:
    width = config.hidden_size
    bias = config.attention_bias
    return NormedAttention(
        qkv=Linear.load(weights, "attn.qkv", inputs=width, outputs=3 * width, bias=bias),
        out=Linear.load(weights, "attn.proj", inputs=width, outputs=width, bias=out_bias),
        heads=config.num_attention_heads,
        norm=norm,
    )


def _load_gated_mlp(
    weights: Weights, config: _Glm4vVisionConfig, width: int, hidden: int, *, bias: bool
) -> GatedMlp:
    return GatedMlp(
        weights,
        gate_up=("gate_proj", "up_proj"),
        down="down_proj",
        width=width,
        hidden=hidden,
        activation=config.hidden_act,
        bias=bias,
    )


class _GlmProjector:
    """From cells to rows: a convolution over each cell, a linear layer, and a gated MLP."""

    def __init__(
        self, visual: Weights, config: _Glm4vVisionConfig, *, merge: int, mlp_width: int
    ) -> None:
        width = config.out_hidden_size
        kernel = visual.take("downsample.weight", width, config.hidden_size, merge, merge)
        # (width, channels, merge, merge) -> (width, cell width), to meet a cell's patches
        by_patch = kernel.permute(0, 2, 3, 1).flatten(1)
        self._convolution = Linear(by_patch, visual.take("downsample.bias", width))
        merger = visual.under("merger.")
        self._linear = Linear.load(merger, "proj", inputs=width, outputs=width, bias=False)
        self._norm = LayerNorm.load(merger, "post_projection_norm", width, _PROJECTOR_NORM_EPS)
        self._mlp = _load_gated_mlp(merger, config, width, mlp_width, bias=False)

    def __call__(self, cells: torch.Tensor) -> torch.Tensor:
        """(cells, cell width) -> (cells, the language model's width)"""
        x = self._linear(self._convolution(cells))
        return self._mlp(functional.gelu(self._norm(x)))


class _GlmTower(QwenTower):
    """What the two towers share. A subclass loads the blocks, and may add to the patches."""

    def __init__(
        self, model: Model, visual: Weights, config: _Glm4vVisionConfig, *, projector_width: int
    ) -> None:
        require_plain_rope(model.checkpoint)
        if config.out_hidden_size != model.family.embedding_width:
            raise SetupError(
                f"config.json: vision_config: out_hidden_size {config.out_hidden_size} is not "
                f"the language model's hidden_size {model.family.embedding_width}"
            )
        super().__init__(model, visual, config, bias=True)

        def load_block(index: int) -> Block:
            return self.load_block(visual.under(f"blocks.{index}."), config)

        self._blocks = BlockStack(load_block, [config.num_hidden_layers], config.head_width)
        self._norm = RmsNorm.load(visual, "post_layernorm", config.hidden_size, config.rms_norm_eps)
        self._projector = _GlmProjector(visual, config, merge=self.merge, mlp_width=projector_width)

    @abstractmethod
    def load_block(self, weights: Weights, config: _Glm4vVisionConfig) -> Block:
        """The block whose tensors are under `weights`."""

    def embed(self, pieces: Sequence[Piece]) -> torch.Tensor:
        """The first block's input: (patches, width)."""
        return self.patches(pieces)

    def encode(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        x = self.embed(pieces)
        x = self._blocks(x, [piece.patches for piece in pieces], self.angles(pieces))
        cells = self.cells(self._norm(x), pieces)
        return self.unpack(self._projector(cells), pieces)


class Glm4vTower(_GlmTower):
    """The tower of GLM-4.1V to 4.6V, which has learned positions as well as rotary ones."""

    def __init__(self, model: Model, visual: Weights) -> None:
        config = model.checkpoint.parse(_Glm4vVisionConfig, "vision_config")
        super().__init__(model, visual, config, projector_width=config.intermediate_size)
        width = config.hidden_size
        self._patch_norm = RmsNorm.load(visual, "post_conv_layernorm", width, config.rms_norm_eps)
        side = config.image_size // config.patch_size
        table = visual.take("embeddings.position_embedding.weight", side**2, width)
        self._positions = StretchedPositions(table, "bicubic")

    def load_block(self, weights: Weights, config: _Glm4vVisionConfig) -> Block:
        attention = _load_attention(weights, config, norm=None, out_bias=False)
        # intermediate_size is the projector's.
        return GlmBlock(
            weights, config, attention, mlp_width=config.out_hidden_size, mlp_bias=False
        )

    def embed(self, pieces: Sequence[Piece]) -> torch.Tensor:
        x = self._patch_norm(self.patches(pieces))
        self._positions.add_to(x, pieces)
        return x


class GlmOcrTower(_GlmTower):
    """GLM-OCR's tower, which normalises each head's queries and keys."""

    def __init__(self, model: Model, visual: Weights) -> None:
        config = model.checkpoint.parse(_GlmOcrVisionConfig, "vision_config")
        super().__init__(model, visual, config, projector_width=3 * config.out_hidden_size)

    def load_block(self, weights: Weights, config: _Glm4vVisionConfig) -> Block:
        scales = [weights.take(f"attn.{name}_norm.weight", config.head_width) for name in "qk"]
        norm = QkNorm(torch.stack(scales)[:, None], config.rms_norm_eps)
        bias = config.attention_bias
        attention = _load_attention(weights, config, norm, out_bias=bias)
        return GlmBlock(
            weights, config, attention, mlp_width=config.intermediate_size, mlp_bias=bias
        )


def load(model: Model, weights: Weights) -> Tower:
    visual = weights.under(*PREFIXES)
    checkpoint = model.checkpoint
    # The model type glm46v takes either tower.
    tower_type = checkpoint.section("vision_config").get("model_type")
    if checkpoint.config["model_type"] == "glm_ocr" or tower_type == "glm_ocr_vision":
        return GlmOcrTower(model, visual)
    return Glm4vTower(model, visual)
