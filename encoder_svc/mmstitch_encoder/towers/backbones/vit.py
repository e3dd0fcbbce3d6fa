"""SigLIP and CLIP: square tiles, with a learned position for each patch."""

from collections.abc import Sequence

import torch
from pydantic import PositiveInt

from mmstitch_encoder.towers.backbones.base import BackboneConfig
from mmstitch_encoder.towers.nn.attention import SelfAttention
from mmstitch_encoder.towers.nn.blocks import Block, BlockStack
from mmstitch_encoder.towers.nn.mlp import Mlp
from mmstitch_encoder.towers.nn.norms import LayerNorm
from mmstitch_encoder.towers.nn.patches import PatchProjection, PixelConfig
from mmstitch_encoder.towers.piece import Piece
from mmstitch_encoder.weights import Weights

_PATCHES = "embeddings.patch_embedding"
_POSITIONS = "embeddings.position_embedding.weight"


class SiglipConfig(BackboneConfig):
    """The vision_config of a SigLIP backbone."""

    facts = BackboneConfig.facts.plus("image_size", "hidden_act", "layer_norm_eps")

    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    patch_size: PositiveInt = 16
    image_size: PositiveInt = 224
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6

    @property
    def side(self) -> int:
        """Patches along a tile's side."""
        return self.image_size // self.patch_size


class ClipConfig(SiglipConfig):
    """The vision_config of a CLIP backbone: the same keys, with other defaults."""

    patch_size: PositiveInt = 32
    hidden_act: str = "quick_gelu"
    layer_norm_eps: float = 1e-5


class VitBlock(Block):
    """The block of SigLIP and CLIP: LayerNorm, biases, and a plain MLP."""

    def __init__(self, weights: Weights, config: SiglipConfig) -> None:
        width = config.hidden_size
        super().__init__(
            attention_norm=LayerNorm.load(weights, "layer_norm1", width, config.layer_norm_eps),
            mlp_norm=LayerNorm.load(weights, "layer_norm2", width, config.layer_norm_eps),
            attention=SelfAttention(
                weights,
                qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
                out="self_attn.out_proj",
                width=width,
                heads=config.num_attention_heads,
                bias=True,
            ),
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


class Siglip:
    """The SigLIP backbone, without its final norm."""

    def __init__(
        self,
        weights: Weights,
        config: SiglipConfig,
        pixels: PixelConfig,
        feature_layers: Sequence[int],
    ) -> None:
        width = config.hidden_size
        self._patches = PatchProjection.load(
            weights, _PATCHES, width, config.patch_size, pixels, bias=True
        )
        self.positions = weights.take(_POSITIONS, config.side**2, width)
        self._blocks = _load_blocks(weights, config, feature_layers)

    def __call__(self, pieces: Sequence[Piece]) -> torch.Tensor:
        length, width = self.positions.shape
        x = self._patches(pieces).view(len(pieces), length, width)
        x += self.positions
        return self._blocks(x.flatten(0, 1), [length] * len(pieces))


class Clip:
    """The CLIP backbone. A class token goes through it ahead of the patches, and is dropped."""

    def __init__(
        self,
        weights: Weights,
        config: SiglipConfig,
        pixels: PixelConfig,
        feature_layers: Sequence[int],
    ) -> None:
        width = config.hidden_size
        self._patches = PatchProjection.load(
            weights, _PATCHES, width, config.patch_size, pixels, bias=False
        )
        self._class_token = weights.take("embeddings.class_embedding", width)
        self._positions = weights.take(_POSITIONS, config.side**2 + 1, width)
        # Checkpoints spell it so.
        self._norm = LayerNorm.load(weights, "pre_layrnorm", width, config.layer_norm_eps)
        self._blocks = _load_blocks(weights, config, feature_layers)

    def __call__(self, pieces: Sequence[Piece]) -> torch.Tensor:
        count = len(pieces)
        length, width = self._positions.shape
        patches = self._patches(pieces).view(count, -1, width)
        x = torch.cat([self._class_token.expand(count, 1, width), patches], dim=1)
        x += self._positions
        features = self._blocks(self._norm(x).flatten(0, 1), [length] * count)
        return features.view(count, length, -1)[:, 1:].flatten(0, 1)


def _load_blocks(
    weights: Weights, config: SiglipConfig, feature_layers: Sequence[int]
) -> BlockStack:
    def load_block(index: int) -> Block:
        return VitBlock(weights.under(f"encoder.layers.{index}."), config)

    return BlockStack(load_block, feature_layers, config.head_width)
