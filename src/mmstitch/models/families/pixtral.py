"""The geometry of Pixtral and Mistral 3: the image at its own shape, up to a longest edge."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from pydantic import Field, PositiveInt

from mmstitch.models.checkpoint import Checkpoint, ConfigSection
from mmstitch.models.facts import DigestedConfig, Facts
from mmstitch.models.families.base import (
    IMAGE_TOKEN_KEYS,
    Family,
    Geometry,
    Placeholder,
    read_text_config,
    require_visible,
    resolve_options,
)
from mmstitch.models.families.size_forms import BoundingSquare
from mmstitch.types.layout import Grid, Layout, Part, Rows, Size, Token

_BREAK = Token("[IMG_BREAK]")
_END = Token("[IMG_END]")
Rounding = Literal["floor", "round"]


@dataclass(frozen=True)
class PixtralGeometry(Geometry):
    """One piece, as lines of cells with a break token between them and an end token after."""

    facts = Facts(always=("longest_edge", "rounding", "patch", "merge"))

    longest_edge: int
    rounding: Rounding
    patch: int  # a patch's side, in pixels
    merge: int  # a cell is this many patches a side

    def layout(self, size: Size) -> Layout:
        shrunk = size
        excess = max(size.width / self.longest_edge, size.height / self.longest_edge)
        if excess > 1:
            shrunk = Size(self._round(size.width / excess), self._round(size.height / excess))
        require_visible(size, shrunk)
        cell = self.patch * self.merge
        cells = Grid(math.ceil(shrunk.height / cell), math.ceil(shrunk.width / cell))
        patches = Grid(cells.rows * self.merge, cells.columns * self.merge)
        canvas = Size(cells.columns * cell, cells.rows * cell)
        line: tuple[Part, ...] = (Rows(cells.columns), _BREAK)
        lines = line * cells.rows
        return Layout(
            size=size,
            canvas=canvas,
            content=canvas,
            grids={"cells": cells, "patches": patches},
            parts=(*lines[:-1], _END),  # the end token replaces the last break
            pieces=1,
            patches=patches.area,
        )

    def worst_case(self) -> Size:
        return Size(self.longest_edge, self.longest_edge)

    def _round(self, side: float) -> int:
        return math.floor(side) if self.rounding == "floor" else max(1, round(side))


class _PixtralModelConfig(ConfigSection):
    image_token_id: int = Field(10, validation_alias=IMAGE_TOKEN_KEYS)
    spatial_merge_size: PositiveInt = 2


class _PixtralPatchConfig(ConfigSection):
    model_type: Literal["pixtral"] = "pixtral"
    patch_size: PositiveInt = 16


class _PixtralProcessorConfig(ConfigSection):
    do_resize: Literal[True] = True
    longest_edge: BoundingSquare = Field(1024, validation_alias="size")


class _PixtralOptions(DigestedConfig):
    facts = Facts(always=("longest_edge", "rounding"))

    longest_edge: PositiveInt
    # transformers floors a shrunk side. Mistral's own tokenizer rounds it.
    rounding: Rounding = "floor"


def load(checkpoint: Checkpoint, image_options: Mapping[str, str]) -> Family:
    config = checkpoint.parse(_PixtralModelConfig)
    vision = checkpoint.parse(_PixtralPatchConfig, "vision_config")
    processor = checkpoint.parse_image_config(_PixtralProcessorConfig)
    options = resolve_options(_PixtralOptions, image_options, longest_edge=processor.longest_edge)
    merge = config.spatial_merge_size if merges_patches(checkpoint) else 1
    text = read_text_config(checkpoint)
    geometry = PixtralGeometry(
        longest_edge=options.longest_edge,
        rounding=options.rounding,
        patch=vision.patch_size,
        merge=merge,
    )
    return Family(
        geometry=geometry,
        image_options=options,
        placeholder=Placeholder(config.image_token_id, ("[IMG]",)),
        image_processors=("Pixtral",),
        embedding_width=text.hidden_size,
        context_length=text.max_position_embeddings,
        option_aliases={"size.longest_edge": "longest_edge"},
        part_separator="",
        control_tokens=(_BREAK.spelling, _END.spelling),
    )


def merges_patches(checkpoint: Checkpoint) -> bool:
    """Whether it is Mistral 3, which merges patches into cells. Pixtral has a row a patch."""
    return bool(checkpoint.config["model_type"] == "mistral3")
