"""PaddleOCR-VL's geometry: Qwen2-VL's, with its own rule for an image thinner than a cell."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from pydantic import PositiveInt

from mmstitch.models.checkpoint import Checkpoint, ConfigSection
from mmstitch.models.families.base import Family, Placeholder, TextConfig
from mmstitch.models.families.qwen2_vl import (
    BUDGET_ALIASES,
    PixelBudget,
    QwenGeometry,
    read_options,
    read_patch_config,
)
from mmstitch.types.layout import Size

_DEFAULT_BUDGET = PixelBudget(shortest_edge=384**2, longest_edge=1536**2)


@dataclass(frozen=True)
class PaddleGeometry(QwenGeometry):
    """Qwen2-VL's one piece, in a budget of pixels."""

    def size_to_fit(self, size: Size) -> Size:
        """A side under a cell counts as a cell, and the other grows with it: the height first."""
        cell = self.patch * self.merge
        if size.height < cell:
            size = Size(round(size.width * cell / size.height), cell)
        if size.width < cell:
            size = Size(cell, round(size.height * cell / size.width))
        return size


class _PaddleModelConfig(ConfigSection):
    image_token_id: int = 100295


class _PaddleTextConfig(TextConfig):
    hidden_size: PositiveInt = 1024
    max_position_embeddings: PositiveInt = 131072


class _PaddleProcessorConfig(ConfigSection):
    temporal_patch_size: Literal[1] = 1


def load(checkpoint: Checkpoint, image_options: Mapping[str, str]) -> Family:
    checkpoint.parse_image_config(_PaddleProcessorConfig)  # only to refuse another value
    vision = read_patch_config(checkpoint, default_patch=14)
    options = read_options(checkpoint, image_options, vision, _DEFAULT_BUDGET)
    # The released checkpoints have the language model's keys at the top of the file.
    text_section = "text_config" if checkpoint.section("text_config") else None
    text = checkpoint.parse(_PaddleTextConfig, text_section)
    config = checkpoint.parse(_PaddleModelConfig)
    geometry = PaddleGeometry(
        **options.model_dump(), patch=vision.patch_size, merge=vision.spatial_merge_size
    )
    return Family(
        geometry=geometry,
        image_options=options,
        placeholder=Placeholder(config.image_token_id, ("<|IMAGE_PLACEHOLDER|>",)),
        image_processors=("PaddleOCRVL",),
        embedding_width=text.hidden_size,
        context_length=text.max_position_embeddings,
        option_aliases=BUDGET_ALIASES,
        part_separator="",
    )
