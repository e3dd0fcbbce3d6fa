"""Phi-3 and Phi-3.5 vision: lines that run across a map of tiles, then a view of the whole."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from mmstitch.models.checkpoint import Checkpoint, Config
from mmstitch.models.families.base import (
    Family,
    Geometry,
    Placeholder,
    TextConfig,
    lines,
    require_visible,
    resolve_options,
)
from mmstitch.types.layout import Grid, Layout, RowRole, Rows, Size

# Constants of the reference's code. The checkpoint's configs do not have them.
TILE = 336
PATCH = 14
MERGE = 2
CELLS = TILE // PATCH // MERGE  # along a tile's side


@dataclass(frozen=True)
class Phi3Geometry(Geometry):
    num_crops: int

    def layout(self, size: Size) -> Layout:
        ratio = max(size) / min(size)
        along = 1  # tiles along the long side
        while (along + 1) * math.ceil((along + 1) / ratio) <= self.num_crops:
            along += 1
        long, short = along * TILE, int(along * TILE / ratio)
        across = math.ceil(short / TILE)
        if size.width < size.height:
            content, tiles = Size(short, long), Grid(along, across)
        else:
            content, tiles = Size(long, short), Grid(across, along)
        require_visible(size, content)

        cells = Grid(tiles.rows * CELLS, tiles.columns * CELLS)
        parts = (*lines(cells), Rows(1, RowRole.SEPARATOR), *lines(Grid(CELLS, CELLS)))
        canvas = Size(tiles.columns * TILE, tiles.rows * TILE)
        pieces = tiles.area + 1
        grids = {"tiles": tiles, "cells": cells}
        return Layout(size, canvas, content, grids, parts, pieces, pieces * (TILE // PATCH) ** 2)

    def worst_case(self) -> Size:
        # One column of tiles has the most lines, and so the most newlines.
        return Size(TILE - 1, TILE * self.num_crops)


class _EmbeddingLayer(Config):
    """The only values that the reference runs."""

    projection_cls: Literal["mlp"]
    use_hd_transform: Literal[True]
    with_learnable_separator: Literal[True]
    hd_transform_order: Literal["sub_glb"]


class _ImageConfig(Config):
    num_crops: int


class _Options(Config):
    num_crops: int = Field(ge=1, le=256)


def load(checkpoint: Checkpoint, image_options: Mapping[str, str]) -> Family:
    checkpoint.parse(_EmbeddingLayer, "embd_layer")
    image = checkpoint.parse_image_config(_ImageConfig)
    options = resolve_options(_Options, image_options, num_crops=image.num_crops)
    text = checkpoint.parse(TextConfig)
    return Family(
        Phi3Geometry(options.num_crops),
        options,
        # The config names no image token. Engines put this one at the image's positions.
        Placeholder(None, ("<|image|>",), numbered_tag=("<|image_", "|>")),
        text.hidden_size,
        text.max_position_embeddings,
        control_tokens=("</s>",),  # it is not marked special
    )
