"""What the backbones have in common."""

from collections.abc import Sequence
from typing import Protocol

import torch
from pydantic import PositiveInt

from mmstitch.errors import SetupError
from mmstitch.models.checkpoint import Config
from mmstitch_encoder.towers.base import Piece


class Backbone(Protocol):
    def __call__(self, pieces: Sequence[Piece]) -> torch.Tensor:
        """-> (the patches of all pieces in reading order, taps * width)"""


class BackboneConfig(Config):
    """Subclasses give transformers' defaults, because checkpoints omit the keys that have them."""

    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    patch_size: PositiveInt

    def taps(self, layers: int | Sequence[int]) -> list[int]:
        """Feature layers as states of the block stack. Negative ones count from the full depth."""
        states = range(self.num_hidden_layers + 1)
        listed = [layers] if isinstance(layers, int) else layers
        if not listed or not all(-len(states) <= layer < len(states) for layer in listed):
            raise SetupError(
                f"the feature layer {layers} is not in a tower of {self.num_hidden_layers} blocks"
            )
        return [states[layer] for layer in listed]
