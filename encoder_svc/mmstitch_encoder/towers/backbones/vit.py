"""SigLIP and CLIP: square tiles, with a learned position for each patch."""

from collections.abc import Sequence

import torch
from pydantic import PositiveInt

from mmstitch_encoder.towers.backbones.base import BackboneConfig
from mmstitch_encoder.towers.base import Piece
from mmstitch_encoder.towers.blocks import BlockNames, BlockShape, BlockStack
from mmstitch_encoder.towers.layers import Norm
from mmstitch_encoder.towers.patches import PatchProjection, PixelConfig
from mmstitch_encoder.weights import Weights

_NAMES = BlockNames(
    block="encoder.layers.{}.",
    attention_norm="layer_norm1",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_out="self_attn.out_proj",
    mlp_norm="layer_norm2",
    mlp_in=("mlp.fc1",),
    mlp_out="mlp.fc2",
)
_PATCHES = "embeddings.patch_embedding"
_POSITIONS = "embeddings.position_embedding.weight"


class SiglipConfig(BackboneConfig):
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
    patch_size: PositiveInt = 32
    hidden_act: str = "quick_gelu"
    layer_norm_eps: float = 1e-5


class Siglip:
    def __init__(
        self, weights: Weights, config: SiglipConfig, pixels: PixelConfig, taps: Sequence[int]
    ) -> None:
        width, size = config.hidden_size, config.patch_size
        self._patches = PatchProjection.load(weights, _PATCHES, width, size, pixels, bias=True)
        self.positions = weights.take(_POSITIONS, config.side**2, width)
        self._blocks = _blocks(weights, config, taps)

    def __call__(self, pieces: Sequence[Piece]) -> torch.Tensor:
        x = self._patches(pieces).view(len(pieces), *self.positions.shape).add_(self.positions)
        return self._blocks(x.flatten(0, 1), [x.shape[1]] * len(pieces))


class Clip:
    """A class token goes through the blocks ahead of the patches, and is then dropped."""

    def __init__(
        self, weights: Weights, config: SiglipConfig, pixels: PixelConfig, taps: Sequence[int]
    ) -> None:
        width, size = config.hidden_size, config.patch_size
        self._patches = PatchProjection.load(weights, _PATCHES, width, size, pixels, bias=False)
        self._class_token = weights.take("embeddings.class_embedding", width)
        self._positions = weights.take(_POSITIONS, config.side**2 + 1, width)
        # Checkpoints spell it so.
        self._norm = Norm.load(weights, "pre_layrnorm", "layer", width, config.layer_norm_eps)
        self._blocks = _blocks(weights, config, taps)

    def __call__(self, pieces: Sequence[Piece]) -> torch.Tensor:
        count, (length, width) = len(pieces), self._positions.shape
        patches = self._patches(pieces).view(count, -1, width)
        x = torch.cat([self._class_token.expand(count, 1, width), patches], dim=1)
        states = self._blocks(self._norm(x.add_(self._positions)).flatten(0, 1), [length] * count)
        return states.view(count, length, -1)[:, 1:].flatten(0, 1)


def _blocks(weights: Weights, config: SiglipConfig, taps: Sequence[int]) -> BlockStack:
    shape = BlockShape(
        config.hidden_size,
        config.num_attention_heads,
        config.intermediate_size,
        config.hidden_act,
        "layer",
        config.layer_norm_eps,
    )
    return BlockStack(weights, _NAMES, shape, taps)
