"""The geometry of GLM-4.xV and GLM-OCR: Qwen2-VL's, with a budget that counts an image twice."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from pydantic import PositiveInt

from mmstitch.errors import SetupError
from mmstitch.models.checkpoint import Checkpoint, ConfigSection
from mmstitch.models.families.base import Family, Placeholder, TextConfig, resolve_options
from mmstitch.models.families.qwen2_vl import (
    BUDGET_ALIASES,
    QwenGeometry,
    QwenOptions,
    read_patch_config,
)
from mmstitch.types.layout import Size

# Each model type's default, which is in its own vocabulary.
_IMAGE_TOKEN_IDS = {"glm4v": 151343, "glm46v": 151343, "glm4v_moe": 151363, "glm_ocr": 59280}


@dataclass(frozen=True)
class GlmGeometry(QwenGeometry):
    """Qwen2-VL's one piece. The budget is for all the frames that the tower takes at a time."""

    facts = QwenGeometry.facts.plus("frames")

    frames: int  # an image stands for each of them

    def budget_frames(self) -> int:
        return self.frames

    def size_to_fit(self, size: Size) -> Size:
        """An image that is thinner than a cell counts as one of its shape that is a cell thick."""
        cell = self.patch * self.merge
        if min(size) >= cell:
            return size
        growth = cell / min(size)
        return Size(int(size.width * growth), int(size.height * growth))


class _GlmModelConfig(ConfigSection):
    image_token_id: int | None = None


class _GlmFramesConfig(ConfigSection):
    temporal_patch_size: PositiveInt = 2


class _GlmPixelBudget(ConfigSection):
    shortest_edge: PositiveInt  # despite their names, both are areas
    longest_edge: PositiveInt


class _GlmProcessorConfig(_GlmFramesConfig):
    do_resize: Literal[True] = True
    patch_size: PositiveInt = 14
    merge_size: PositiveInt = 2
    # At any other value, transformers' two Glmga image processors give different sizes.
    patch_expand_factor: Literal[1] = 1
    size: _GlmPixelBudget = _GlmPixelBudget(shortest_edge=112**2, longest_edge=15000 * 28**2)


def load(checkpoint: Checkpoint, image_options: Mapping[str, str]) -> Family:
    vision = read_patch_config(checkpoint, default_patch=14)
    frames = checkpoint.parse(_GlmFramesConfig, "vision_config").temporal_patch_size
    processor = checkpoint.parse_image_config(_GlmProcessorConfig)
    for key, tower_key, tower_value in (
        ("patch_size", "patch_size", vision.patch_size),
        ("merge_size", "spatial_merge_size", vision.spatial_merge_size),
        ("temporal_patch_size", "temporal_patch_size", frames),
    ):
        value = getattr(processor, key)
        if value != tower_value:
            raise SetupError(
                f"{checkpoint.image_config_source}: {key} is {value}, "
                f"but config.json's vision_config has {tower_key} {tower_value}"
            )
    options = resolve_options(
        QwenOptions,
        image_options,
        min_pixels=processor.size.shortest_edge,
        max_pixels=processor.size.longest_edge,
    )
    model_type = checkpoint.config["model_type"]
    image_token_id = checkpoint.parse(_GlmModelConfig).image_token_id
    if image_token_id is None:
        image_token_id = _IMAGE_TOKEN_IDS[model_type]
    text = _read_text_config(checkpoint, model_type)
    geometry = GlmGeometry(
        **options.model_dump(),
        patch=vision.patch_size,
        merge=vision.spatial_merge_size,
        frames=frames,
    )
    return Family(
        geometry=geometry,
        image_options=options,
        placeholder=Placeholder(image_token_id, ("<|image|>",)),
        image_processors=("Glm4",),
        embedding_width=text.hidden_size,
        context_length=text.max_position_embeddings,
        option_aliases=BUDGET_ALIASES,
        part_separator="",
    )


def _read_text_config(checkpoint: Checkpoint, model_type: str) -> TextConfig:
    if not checkpoint.section("text_config"):  # GLM-4.1V has these keys at the top of the file
        return checkpoint.parse(TextConfig)
    default_type = "glm4v_text" if model_type == "glm46v" else f"{model_type}_text"
    return checkpoint.parse_with_defaults(TextConfig, "text_config", default_type)
