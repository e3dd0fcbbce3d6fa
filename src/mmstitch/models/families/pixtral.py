"""Pixtral and Mistral 3: the picture at its own shape, as lines of cells with breaks between."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from pydantic import AliasPath, Field, PositiveInt

from mmstitch.models.checkpoint import Checkpoint, Config
from mmstitch.models.families.base import (
    IMAGE_TOKEN_KEYS,
    Family,
    Geometry,
    Placeholder,
    read_text_config,
    require_visible,
    resolve_options,
)
from mmstitch.types.layout import Grid, Layout, Part, Rows, Size, Token

_BREAK, _END = Token("[IMG_BREAK]"), Token("[IMG_END]")
Rounding = Literal["floor", "round"]


@dataclass(frozen=True)
class PixtralGeometry(Geometry):
    longest_edge: int
    rounding: Rounding
    patch: int
    merge: int  # a cell is this many patches a side

    def layout(self, size: Size) -> Layout:
        shrunk = size
        if (excess := max(size.width / self.longest_edge, size.height / self.longest_edge)) > 1:
            shrunk = Size(self._round(size.width / excess), self._round(size.height / excess))
        require_visible(size, shrunk)
        cell = self.patch * self.merge
        cells = Grid(math.ceil(shrunk.height / cell), math.ceil(shrunk.width / cell))
        patches = Grid(cells.rows * self.merge, cells.columns * self.merge)
        canvas = Size(cells.columns * cell, cells.rows * cell)
        line: tuple[Part, ...] = (Rows(cells.columns), _BREAK)
        parts = (*(line * cells.rows)[:-1], _END)
        grids = {"cells": cells, "patches": patches}
        return Layout(size, canvas, canvas, grids, parts, pieces=1, patches=patches.area)

    def worst_case(self) -> Size:
        return Size(self.longest_edge, self.longest_edge)

    def _round(self, side: float) -> int:
        return math.floor(side) if self.rounding == "floor" else max(1, round(side))


class _ModelConfig(Config):
    image_token_id: int = Field(10, validation_alias=IMAGE_TOKEN_KEYS)
    spatial_merge_size: PositiveInt = 2


class _VisionConfig(Config):
    model_type: Literal["pixtral"] = "pixtral"
    patch_size: PositiveInt = 16


class _ImageConfig(Config):
    do_resize: Literal[True] = True
    longest_edge: int = Field(1024, validation_alias=AliasPath("size", "longest_edge"))


class _Options(Config):
    longest_edge: PositiveInt
    # transformers floors a shrunk side. Mistral's own tokenizer rounds it.
    rounding: Rounding = "floor"


def load(checkpoint: Checkpoint, image_options: Mapping[str, str]) -> Family:
    config = checkpoint.parse(_ModelConfig)
    vision = checkpoint.parse(_VisionConfig, "vision_config")
    image = checkpoint.parse_image_config(_ImageConfig)
    options = resolve_options(_Options, image_options, longest_edge=image.longest_edge)
    merge = config.spatial_merge_size if merges_patches(checkpoint) else 1
    text = read_text_config(checkpoint)
    return Family(
        PixtralGeometry(options.longest_edge, options.rounding, vision.patch_size, merge),
        options,
        Placeholder(config.image_token_id, ("[IMG]",)),
        text.hidden_size,
        text.max_position_embeddings,
        part_separator="",
        control_tokens=(_BREAK.spelling, _END.spelling),
    )


def merges_patches(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.config["model_type"] == "mistral3")
