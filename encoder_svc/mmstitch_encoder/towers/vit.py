"""SigLIP: a vision transformer for square tiles, with a learned position for each patch."""

from collections.abc import Sequence

import torch
from pydantic import PositiveInt

from mmstitch.checkpoint import Config
from mmstitch_encoder.towers.base import Piece
from mmstitch_encoder.towers.blocks import BlockNames, BlockShape, BlockStack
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


class VitConfig(Config):
    """With SigLIP's defaults: checkpoints omit the keys that have them."""

    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 16
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6

    @property
    def side(self) -> int:
        """Patches along a tile's side."""
        return self.image_size // self.patch_size


class Vit:
    def __init__(
        self, weights: Weights, config: VitConfig, pixels: PixelConfig, taps: Sequence[int]
    ) -> None:
        width = config.hidden_size
        self._patches = PatchProjection.load(
            weights, "embeddings.patch_embedding", width, config.patch_size, pixels, bias=True
        )
        self.positions = weights.take("embeddings.position_embedding.weight", config.side**2, width)
        shape = BlockShape(
            width,
            config.num_attention_heads,
            config.intermediate_size,
            config.hidden_act,
            "layer",
            config.layer_norm_eps,
        )
        self._blocks = BlockStack(weights, _NAMES, shape, taps)

    def __call__(self, tiles: Sequence[Piece]) -> torch.Tensor:
        """-> (tiles, patches, taps * width)"""
        x = self._patches(tiles).unflatten(0, (len(tiles), -1)).add_(self.positions)
        states = self._blocks(x.flatten(0, 1), [x.shape[1]] * len(tiles))
        return states.view(len(tiles), -1, states.shape[1])
