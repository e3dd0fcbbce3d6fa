"""What the LLaVA line shares, Pixtral included: tensor names, and the two-layer projector."""

from typing import Literal

from mmstitch.models.facts import DigestedConfig, Facts
from mmstitch_encoder.towers.nn.mlp import Mlp
from mmstitch_encoder.weights import Weights

# A model saved by transformers 4, one saved by 5, and the names that 5 uses in memory.
TOWER_PREFIXES = (
    "vision_tower.vision_model.",
    "vision_tower.",
    "model.vision_tower.vision_model.",
    "model.vision_tower.",
)
PROJECTOR_PREFIXES = ("multi_modal_projector.", "model.multi_modal_projector.")


class ProjectorConfig(DigestedConfig):
    """The keys of config.json that choose the feature layers and shape the projector."""

    facts = Facts(
        always=(
            "vision_feature_layer",
            "vision_feature_select_strategy",
            "projector_hidden_act",
            "multimodal_projector_bias",
        )
    )

    vision_feature_layer: int | tuple[int, ...] = -2
    vision_feature_select_strategy: Literal["default", "full"] = "default"
    projector_hidden_act: str = "gelu"
    multimodal_projector_bias: bool = True


def load_projector(weights: Weights, config: ProjectorConfig, inputs: int, outputs: int) -> Mlp:
    return Mlp(
        weights.under(*PROJECTOR_PREFIXES),
        up="linear_1",
        down="linear_2",
        inputs=inputs,
        hidden=outputs,
        outputs=outputs,
        activation=config.projector_hidden_act,
        bias=config.multimodal_projector_bias,
    )
