"""The geometry of Qwen3-VL and Qwen3.5: Qwen2-VL's, with wider rows for DeepStack.

DeepStack feeds the outputs of some of the tower's earlier blocks to the language model too. Each
is a further level of the embedding, and a row holds all its levels side by side.
"""

from collections.abc import Mapping

from pydantic import NonNegativeInt

from mmstitch.models.checkpoint import Checkpoint, ConfigSection
from mmstitch.models.families import qwen2_vl
from mmstitch.models.families.base import Family


class _DeepStackConfig(ConfigSection):
    deepstack_visual_indexes: tuple[NonNegativeInt, ...] = (8, 16, 24)


def deepstack_blocks(checkpoint: Checkpoint) -> tuple[int, ...]:
    """The blocks whose output is a further level. Qwen3.5 has none, whatever its config lists."""
    if checkpoint.config["model_type"].startswith("qwen3_5"):
        return ()
    return checkpoint.parse(_DeepStackConfig, "vision_config").deepstack_visual_indexes


def load(checkpoint: Checkpoint, image_options: Mapping[str, str]) -> Family:
    levels = 1 + len(deepstack_blocks(checkpoint))
    return qwen2_vl.load(checkpoint, image_options, default_patch=16, levels=levels)
