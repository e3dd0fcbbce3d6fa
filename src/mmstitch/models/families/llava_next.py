"""The geometry of LLaVA-NeXT and Granite Vision 3, which their authors call "any resolution"."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from pydantic import Field, PositiveInt

from mmstitch.errors import SetupError
from mmstitch.models.checkpoint import Checkpoint, ConfigSection
from mmstitch.models.facts import DigestedConfig, Facts
from mmstitch.models.families.base import (
    IMAGE_TOKEN_KEYS,
    Family,
    Geometry,
    Placeholder,
    lines,
    read_text_config,
    resolve_options,
)
from mmstitch.models.families.size_forms import Sides
from mmstitch.types.layout import Grid, Layout, Rows, Size

_Pinpoints = tuple[tuple[PositiveInt, PositiveInt], ...]  # the canvases, as (height, width)
_DEFAULT_PINPOINTS = ((336, 672), (672, 336), (672, 672), (1008, 336), (336, 1008))


@dataclass(frozen=True)
class LlavaNextGeometry(Geometry):
    """A view of the whole image, then lines of cells across the tiles of the best canvas."""

    facts = Facts(always=("canvases", "tile", "side"))

    canvases: tuple[Size, ...]
    tile: int  # a tile's side, in pixels
    side: int  # cells along a tile's side

    def layout(self, size: Size) -> Layout:
        # The most useful pixels, then the smallest canvas, then the first listed.
        canvas = min(self.canvases, key=lambda c: (-_useful_pixels(size, c), c.pixels))
        tiles = Grid(canvas.height // self.tile, canvas.width // self.tile)
        all_cells = Grid(tiles.rows * self.side, tiles.columns * self.side)
        cells = _without_padding(size, all_cells)
        pieces = tiles.area + 1
        return Layout(
            size=size,
            canvas=canvas,
            content=_fit(size, canvas),
            grids={"tiles": tiles, "cells": cells},
            parts=(Rows(self.side**2), *lines(cells)),
            pieces=pieces,
            patches=pieces * self.side**2,
        )

    def worst_case(self) -> Size:
        return max(self.canvases, key=lambda canvas: self.layout(canvas).embedding_count)


def _useful_pixels(size: Size, canvas: Size) -> int:
    """How many of the image's own pixels survive on the canvas. Scaling up adds none."""
    zoom = min(canvas.width / size.width, canvas.height / size.height)
    return min(int(size.width * zoom) * int(size.height * zoom), size.pixels)


def _fit(size: Size, canvas: Size) -> Size:
    """The largest size of the image's shape that fits on the canvas."""
    across = canvas.width / size.width
    down = canvas.height / size.height
    if across < down:
        return Size(canvas.width, min(math.ceil(size.height * across), canvas.height))
    return Size(min(math.ceil(size.width * down), canvas.width), canvas.height)


def _without_padding(size: Size, full: Grid) -> Grid:
    """The cells that are left when those of the padding are dropped.

    Equally many are dropped on both sides. Of a very thin image none may be left.
    """

    def kept(cells: int, covered: float) -> int:
        # The reference rounds to 7 places, so that 24.999999999999996 covers 25 cells.
        return cells - 2 * ((cells - int(round(covered, 7))) // 2)

    if size.width / size.height > full.columns / full.rows:
        return Grid(kept(full.rows, size.height * (full.columns / size.width)), full.columns)
    return Grid(full.rows, kept(full.columns, size.width * (full.rows / size.height)))


class _LlavaNextModelConfig(ConfigSection):
    image_token_id: int = Field(32000, validation_alias=IMAGE_TOKEN_KEYS)
    image_grid_pinpoints: _Pinpoints = Field(_DEFAULT_PINPOINTS, min_length=1)


class _LlavaNextPatchConfig(ConfigSection):
    image_size: PositiveInt
    patch_size: PositiveInt


class _LlavaNextProcessorConfig(ConfigSection):
    do_resize: Literal[True] = True
    size: Sides
    crop_size: Sides | None = None
    image_grid_pinpoints: _Pinpoints = _DEFAULT_PINPOINTS


def load(checkpoint: Checkpoint, image_options: Mapping[str, str]) -> Family:
    config = checkpoint.parse(_LlavaNextModelConfig)
    vision = checkpoint.parse_with_defaults(
        _LlavaNextPatchConfig, "vision_config", "clip_vision_model"
    )
    processor = checkpoint.parse_image_config(_LlavaNextProcessorConfig)
    tile = vision.image_size
    pinpoints = config.image_grid_pinpoints
    # The reference cuts tiles by the preprocessor's values and lays them out by the model's.
    sides = processor.size | (processor.crop_size or set())
    source = checkpoint.image_config_source
    if sides != {tile}:
        raise SetupError(
            f"{source}: size and crop_size have the sides {sorted(sides)}, "
            f"but config.json's vision_config has image_size {tile}"
        )
    if set(processor.image_grid_pinpoints) != set(pinpoints):
        raise SetupError(f"image_grid_pinpoints differ between config.json and {source}")
    if any(side % tile for pinpoint in pinpoints for side in pinpoint):
        raise SetupError(
            f"config.json: image_grid_pinpoints are not all multiples of the tile's {tile} pixels"
        )
    canvases = tuple(Size(width, height) for height, width in pinpoints)
    text = read_text_config(checkpoint)
    return Family(
        geometry=LlavaNextGeometry(canvases=canvases, tile=tile, side=tile // vision.patch_size),
        image_options=resolve_options(DigestedConfig, image_options),  # it has none
        placeholder=Placeholder(config.image_token_id, ("<image>",)),
        image_processors=("LlavaNext",),
        embedding_width=text.hidden_size,
        context_length=text.max_position_embeddings,
    )
