"""Gemma 4's vision transformer: an image of any shape, with learned and rotary positions."""

from collections.abc import Sequence

import torch
from pydantic import Field, PositiveInt

from mmstitch.errors import SetupError
from mmstitch_encoder.towers.backbones.base import ROPE_THETA_KEYS, BackboneConfig
from mmstitch_encoder.towers.nn.blocks import Block, BlockStack, PackedBatch
from mmstitch_encoder.towers.nn.clipped import Bounds, ClippedLinear, ClippedWeight
from mmstitch_encoder.towers.nn.linear import find_activation
from mmstitch_encoder.towers.nn.normed_attention import NormedAttention, QkNorm
from mmstitch_encoder.towers.nn.norms import RmsNorm
from mmstitch_encoder.towers.nn.patches import Channels, PatchProjection, PixelConfig
from mmstitch_encoder.towers.nn.rope import rope_angles, rope_frequencies
from mmstitch_encoder.towers.piece import Normalization, Piece
from mmstitch_encoder.weights import Weights


class Gemma4VisionConfig(BackboneConfig):
    """The vision_config of a Gemma 4 backbone."""

    facts = BackboneConfig.facts.plus(
        "num_key_value_heads",
        "head_dim",
        "hidden_activation",
        "rms_norm_eps",
        "rope_theta",
        "position_embedding_size",
        "use_clipped_linears",
        "standardize",
    )

    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 16
    num_attention_heads: PositiveInt = 12
    num_key_value_heads: PositiveInt = 12
    head_dim: int = Field(64, gt=0, multiple_of=4)
    patch_size: PositiveInt = 16
    hidden_activation: str = "gelu_pytorch_tanh"
    rms_norm_eps: float = 1e-6
    rope_theta: float = Field(100.0, validation_alias=ROPE_THETA_KEYS)
    position_embedding_size: PositiveInt = 10240
    use_clipped_linears: bool = False
    standardize: bool = False

    @property
    def head_width(self) -> int:
        return self.head_dim


class Gemma4PixelConfig(PixelConfig):
    """The defaults of Gemma 4's image processor, which leaves pixels between 0 and 1."""

    do_normalize: bool = False
    image_mean: Channels = (0.0, 0.0, 0.0)
    image_std: Channels = (1.0, 1.0, 1.0)

    @property
    def normalization(self) -> Normalization:
        """The processor's steps and the tower's first one, 2 * (x - 0.5), together."""
        full_scale, means, stds = super().normalization
        halves = (stds[0] / 2, stds[1] / 2, stds[2] / 2)
        centres = (means[0] + halves[0], means[1] + halves[1], means[2] + halves[2])
        return Normalization(full_scale=full_scale, mean=centres, std=halves)


def _load_attention(weights: Weights, config: Gemma4VisionConfig) -> NormedAttention:
    heads, head_width = config.num_attention_heads, config.head_dim
    if heads % config.num_key_value_heads:
        raise SetupError(
            f"config.json: vision_config: num_attention_heads {heads} is not a multiple of "
            f"num_key_value_heads {config.num_key_value_heads}"
        )
    # The reference rotates a head's quarters 0 and 1 by the column, and 2 and 3 by the row. Our
    # RoPE pairs the two halves. Queries and keys that are reordered alike give the same scores.
    quarters = torch.arange(head_width).view(4, -1)
    for_rope = quarters[[2, 0, 3, 1]].flatten()

    def projection(name: str, own_heads: int, order: torch.Tensor) -> ClippedWeight:
        """With a copy of a shared head for each query head."""
        layer = _take(weights, config, name, config.hidden_size, own_heads * head_width)
        by_head = layer.weight.unflatten(0, (own_heads, head_width))[:, order]
        repeated = by_head.repeat_interleave(heads // own_heads, dim=0)
        return layer._replace(weight=repeated.flatten(0, 1))

    qkv = ClippedLinear(
        projection("q_proj", heads, for_rope),
        projection("k_proj", config.num_key_value_heads, for_rope),
        projection("v_proj", config.num_key_value_heads, quarters.flatten()),
    )
    out = ClippedLinear(_take(weights, config, "o_proj", heads * head_width, config.hidden_size))
    # The reference does not divide the scores by the root of a head's width, as our kernels do.
    for_queries = weights.take("q_norm.weight", head_width).float()[for_rope] * head_width**0.5
    for_keys = weights.take("k_norm.weight", head_width).float()[for_rope]
    scales = torch.stack([for_queries, for_keys, torch.ones_like(for_keys)])
    norm = QkNorm(scales[:, None], config.rms_norm_eps)
    return NormedAttention(qkv=qkv, out=out, heads=heads, norm=norm)


def _take(
    weights: Weights, config: Gemma4VisionConfig, name: str, inputs: int, outputs: int
) -> ClippedWeight:
    weight = weights.take(f"{name}.linear.weight", outputs, inputs)
    if not config.use_clipped_linears:
        return ClippedWeight(weight)

    def bounds(side: str) -> Bounds:
        low, high = (weights.take(f"{name}.{side}_{end}").item() for end in ("min", "max"))
        return (low, high)

    return ClippedWeight(weight, bounds("input"), bounds("output"))


class _Gemma4Mlp:
    """A gated MLP of clipped layers."""

    def __init__(self, weights: Weights, config: Gemma4VisionConfig) -> None:
        width, hidden = config.hidden_size, config.intermediate_size
        self._activation = find_activation(config.hidden_activation)
        self._gate_up = ClippedLinear(
            _take(weights, config, "gate_proj", width, hidden),
            _take(weights, config, "up_proj", width, hidden),
        )
        self._down = ClippedLinear(_take(weights, config, "down_proj", hidden, width))

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = self._gate_up(x).chunk(2, dim=1)
        return self._down(self._activation.in_place(gate) * up)


class Gemma4Block(Block):
    """Gemma 4's block, which normalises what each branch adds as well as what it reads."""

    def __init__(self, weights: Weights, config: Gemma4VisionConfig) -> None:
        def norm(name: str) -> RmsNorm:
            return RmsNorm.load(weights, name, config.hidden_size, config.rms_norm_eps)

        super().__init__(
            attention_norm=norm("input_layernorm"),
            mlp_norm=norm("pre_feedforward_layernorm"),
            attention=_load_attention(weights.under("self_attn."), config),
            mlp=_Gemma4Mlp(weights.under("mlp."), config),
        )
        self._after_attention = norm("post_attention_layernorm")
        self._after_mlp = norm("post_feedforward_layernorm")

    def attend(self, x: torch.Tensor, batch: PackedBatch) -> torch.Tensor:
        return self._after_attention(super().attend(x, batch))

    def feed_forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._after_mlp(super().feed_forward(x))


class Gemma4:
    """The Gemma 4 backbone, up to its pooling."""

    def __init__(
        self, weights: Weights, config: Gemma4VisionConfig, pixels: Gemma4PixelConfig
    ) -> None:
        def load_block(index: int) -> Block:
            return Gemma4Block(weights.under(f"encoder.layers.{index}."), config)

        width, size = config.hidden_size, config.patch_size
        embedder = weights.under("patch_embedder.")
        matrix = embedder.take("input_proj.weight", width, size * size * 3)
        kernel = matrix.view(width, size, size, 3).permute(0, 3, 1, 2)
        self._patches = PatchProjection(kernel, None, pixels)
        # A position is the sum of its column's vector and its row's.
        self._by_column, self._by_row = embedder.take(
            "position_embedding_table", 2, config.position_embedding_size, width
        )
        self._frequencies = rope_frequencies(config.rope_theta, config.head_width // 4)
        self._blocks = BlockStack(load_block, [config.num_hidden_layers], config.head_width)

    def __call__(self, pieces: Sequence[Piece]) -> torch.Tensor:
        x = self._patches(pieces)
        lengths = [piece.patches for piece in pieces]
        for piece, tokens in zip(pieces, torch.split(x, lengths), strict=True):
            rows, columns = piece.grid
            positions = self._by_row[:rows, None] + self._by_column[:columns]
            tokens += positions.flatten(0, 1)
        return self._blocks(x, lengths, rope_angles(pieces, self._frequencies, self._frequencies))
