"""The feature layers and the two-layer projector of the LLaVA line, Pixtral among them."""

from typing import Literal

from mmstitch.models.checkpoint import Config
from mmstitch_encoder.towers.layers import Projector
from mmstitch_encoder.weights import Weights

# A model saved by transformers 4, one saved by 5, and the names that 5 uses in memory.
TOWER_PREFIXES = (
    "vision_tower.vision_model.",
    "vision_tower.",
    "model.vision_tower.vision_model.",
    "model.vision_tower.",
)
PROJECTOR_PREFIXES = ("multi_modal_projector.", "model.multi_modal_projector.")


class ProjectorConfig(Config):
    vision_feature_layer: int | tuple[int, ...] = -2
    vision_feature_select_strategy: Literal["default", "full"] = "default"
    projector_hidden_act: str = "gelu"
    multimodal_projector_bias: bool = True


def load_projector(weights: Weights, config: ProjectorConfig, inputs: int, width: int) -> Projector:
    return Projector.load(
        weights.under(*PROJECTOR_PREFIXES),
        ("linear_1", "linear_2"),
        inputs,
        width,
        config.projector_hidden_act,
        bias=config.multimodal_projector_bias,
    )
