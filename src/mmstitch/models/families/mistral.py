"""Pixtral and Mistral 3 in Mistral's own layout: Pixtral's geometry, with sides that are rounded.

The reference is mistral-common, which also writes the prompts.
"""

from collections.abc import Mapping
from typing import Literal

from pydantic import PositiveInt

from mmstitch.errors import SetupError
from mmstitch.models.checkpoint import Checkpoint, ConfigSection
from mmstitch.models.facts import DigestedConfig, Facts
from mmstitch.models.families.base import Family, Placeholder, resolve_options
from mmstitch.models.families.pixtral import PixtralGeometry

VISION_SECTION = "vision_encoder"


class _MistralParams(ConfigSection):
    dim: PositiveInt
    max_position_embeddings: PositiveInt = 128_000  # vLLM's default for this layout


class _MistralPatchParams(ConfigSection):
    image_token_id: int
    patch_size: PositiveInt
    mm_projector_id: Literal["", "patch_merge"] = ""
    spatial_merge_size: PositiveInt = 1


class _TekkenImageConfig(ConfigSection):
    image_patch_size: PositiveInt
    max_image_size: PositiveInt
    spatial_merge_size: PositiveInt = 1


class _MistralOptions(DigestedConfig):
    facts = Facts(always=("longest_edge",))

    longest_edge: PositiveInt


def load(checkpoint: Checkpoint, image_options: Mapping[str, str]) -> Family:
    if not checkpoint.section(VISION_SECTION):
        raise SetupError(f"params.json has no {VISION_SECTION}, so the model takes no images")
    params = checkpoint.parse(_MistralParams)
    vision = checkpoint.parse(_MistralPatchParams, VISION_SECTION)
    images = checkpoint.parse_image_config(_TekkenImageConfig)
    merge = vision.spatial_merge_size if vision.mm_projector_id else 1
    if (images.image_patch_size, images.spatial_merge_size) != (vision.patch_size, merge):
        raise SetupError(
            f"{checkpoint.image_config_source}: image_patch_size and spatial_merge_size are "
            f"{images.image_patch_size} and {images.spatial_merge_size}, but params.json's "
            f"{VISION_SECTION} has patch_size {vision.patch_size} and merges by {merge}"
        )
    options = resolve_options(_MistralOptions, image_options, longest_edge=images.max_image_size)
    geometry = PixtralGeometry(
        longest_edge=options.longest_edge, rounding="round", patch=vision.patch_size, merge=merge
    )
    return Family(
        geometry=geometry,
        image_options=options,
        placeholder=Placeholder(vision.image_token_id, ("[IMG]",)),
        embedding_width=params.dim,
        context_length=params.max_position_embeddings,
    )
