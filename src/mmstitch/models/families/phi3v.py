"""The geometry of Phi-3 and Phi-3.5 vision, which Microsoft calls the "HD transform"."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from mmstitch.models.checkpoint import Checkpoint, ConfigSection
from mmstitch.models.facts import DigestedConfig, Facts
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
    """Lines of cells across a grid of tiles, a separator row, and a view of the whole image."""

    facts = Facts(always=("num_crops",))

    num_crops: int  # the most tiles

    def layout(self, size: Size) -> Layout:
        ratio = max(size) / min(size)
        along = 1  # tiles along the long side
        while (along + 1) * math.ceil((along + 1) / ratio) <= self.num_crops:
            along += 1
        long = along * TILE
        short = int(long / ratio)
        across = math.ceil(short / TILE)
        if size.width < size.height:
            content, tiles = Size(short, long), Grid(along, across)
        else:
            content, tiles = Size(long, short), Grid(across, along)
        require_visible(size, content)

        cells = Grid(tiles.rows * CELLS, tiles.columns * CELLS)
        parts = (*lines(cells), Rows(1, RowRole.SEPARATOR), *lines(Grid(CELLS, CELLS)))
        pieces = tiles.area + 1
        return Layout(
            size=size,
            canvas=Size(tiles.columns * TILE, tiles.rows * TILE),
            content=content,
            grids={"tiles": tiles, "cells": cells},
            parts=parts,
            pieces=pieces,
            patches=pieces * (TILE // PATCH) ** 2,
        )

    def worst_case(self) -> Size:
        # One column of tiles has the most lines, and so the most newlines.
        return Size(TILE - 1, TILE * self.num_crops)


class _Phi3EmbeddingConfig(ConfigSection):
    """The embd_layer section, limited to the only values that the reference can run."""

    projection_cls: Literal["mlp"]
    use_hd_transform: Literal[True]
    with_learnable_separator: Literal[True]
    hd_transform_order: Literal["sub_glb"]


class _Phi3ProcessorConfig(ConfigSection):
    num_crops: int


class _Phi3Options(DigestedConfig):
    facts = Facts(always=("num_crops",))

    num_crops: int = Field(ge=1, le=256)


def load(checkpoint: Checkpoint, image_options: Mapping[str, str]) -> Family:
    checkpoint.parse(_Phi3EmbeddingConfig, "embd_layer")
    processor = checkpoint.parse_image_config(_Phi3ProcessorConfig)
    options = resolve_options(_Phi3Options, image_options, num_crops=processor.num_crops)
    text = checkpoint.parse(TextConfig)
    return Family(
        geometry=Phi3Geometry(options.num_crops),
        image_options=options,
        # The config names no image token. Engines put this one at the image's positions.
        placeholder=Placeholder(None, ("<|image|>",), numbered_tag=("<|image_", "|>")),
        embedding_width=text.hidden_size,
        context_length=text.max_position_embeddings,
        control_tokens=("</s>",),  # it is not marked special
    )
