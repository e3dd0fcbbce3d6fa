"""What the backbones have in common."""

from collections.abc import Sequence
from typing import Literal, Protocol

import torch
from pydantic import AliasChoices, AliasPath, Field, PositiveInt

from mmstitch.errors import SetupError
from mmstitch.models.checkpoint import Checkpoint, ConfigSection
from mmstitch.models.facts import DigestedConfig, Facts
from mmstitch_encoder.towers.piece import Piece

# transformers 5 saves it under the first, and transformers 4 under the second.
ROPE_THETA_KEYS = AliasChoices(AliasPath("rope_parameters", "rope_theta"), "rope_theta")


class _RopeKind(ConfigSection):
    rope_type: Literal["axial", "default"] = Field(
        "axial", validation_alias=AliasPath("rope_parameters", "rope_type")
    )


def require_plain_rope(checkpoint: Checkpoint) -> None:
    """Raise SetupError if vision_config asks for a scaled kind of RoPE. No tower has one."""
    checkpoint.parse(_RopeKind, "vision_config")


class Backbone(Protocol):
    """A vision transformer: pieces in, a vector for each patch out."""

    def __call__(self, pieces: Sequence[Piece]) -> torch.Tensor:
        """-> (the patches of all pieces in reading order, feature layers * width)"""


class BackboneConfig(DigestedConfig):
    """A backbone's sizes. Subclasses have transformers' defaults, which checkpoints leave out."""

    facts = Facts(
        always=(
            "hidden_size",
            "intermediate_size",
            "num_hidden_layers",
            "num_attention_heads",
            "patch_size",
        )
    )

    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    patch_size: PositiveInt

    @property
    def head_width(self) -> int:
        """Raises SetupError if the heads cannot share the width evenly."""
        width, heads = self.hidden_size, self.num_attention_heads
        if width % heads:
            raise SetupError(
                f"config.json: vision_config: the width {width} does not divide into {heads} heads "
                "(num_attention_heads or num_heads)"
            )
        return width // heads

    def feature_layers(self, layers: int | Sequence[int]) -> list[int]:
        """A config's feature layers, for `BlockStack`. Negative ones count from the end."""
        states = range(self.num_hidden_layers + 1)
        listed = [layers] if isinstance(layers, int) else layers
        if not listed or not all(-len(states) <= layer < len(states) for layer in listed):
            raise SetupError(
                f"config.json: vision_feature_layer: the feature layer {layers} "
                f"is not in a tower of {self.num_hidden_layers} blocks"
            )
        return [states[layer] for layer in listed]
