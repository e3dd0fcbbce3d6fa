"""LLaVA-NeXT and Granite Vision 3: a view of the whole, then lines across the best canvas."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, PositiveInt

from mmstitch.errors import SetupError
from mmstitch.models.checkpoint import Checkpoint, Config
from mmstitch.models.families.base import (
    IMAGE_TOKEN_KEYS,
    Family,
    Geometry,
    Placeholder,
    lines,
    read_text_config,
    resolve_options,
)
from mmstitch.types.layout import Grid, Layout, Rows, Size

_Pinpoints = tuple[tuple[PositiveInt, PositiveInt], ...]  # height, width
_DEFAULT_PINPOINTS = ((336, 672), (672, 336), (672, 672), (1008, 336), (336, 1008))


@dataclass(frozen=True)
class LlavaNextGeometry(Geometry):
    canvases: tuple[Size, ...]
    tile: int
    side: int  # cells along a tile's side

    def layout(self, size: Size) -> Layout:
        # The most useful pixels, then the smallest canvas, then the first listed.
        canvas = min(self.canvases, key=lambda c: (-_useful_pixels(size, c), c.pixels))
        tiles = Grid(canvas.height // self.tile, canvas.width // self.tile)
        cells = _without_padding(size, Grid(tiles.rows * self.side, tiles.columns * self.side))
        parts = (Rows(self.side**2), *lines(cells))
        pieces = tiles.area + 1
        grids = {"tiles": tiles, "cells": cells}
        return Layout(size, canvas, _fit(size, canvas), grids, parts, pieces, pieces * self.side**2)

    def worst_case(self) -> Size:
        return max(self.canvases, key=lambda canvas: self.layout(canvas).embedding_count)


def _useful_pixels(size: Size, canvas: Size) -> int:
    zoom = min(canvas.width / size.width, canvas.height / size.height)
    return min(int(size.width * zoom) * int(size.height * zoom), size.pixels)


def _fit(size: Size, canvas: Size) -> Size:
    across, down = canvas.width / size.width, canvas.height / size.height
    if across < down:
        return Size(canvas.width, min(math.ceil(size.height * across), canvas.height))
    return Size(min(math.ceil(size.width * down), canvas.width), canvas.height)


def _without_padding(size: Size, full: Grid) -> Grid:
    """Equally many cells go on both sides. On a very thin picture none may be left."""

    def kept(cells: int, covered: float) -> int:
        # The reference rounds to 7 places, so that 24.999999999999996 covers 25 cells.
        return cells - 2 * ((cells - int(round(covered, 7))) // 2)

    if size.width / size.height > full.columns / full.rows:
        return Grid(kept(full.rows, size.height * (full.columns / size.width)), full.columns)
    return Grid(full.rows, kept(full.columns, size.width * (full.rows / size.height)))


class _ModelConfig(Config):
    image_token_id: int = Field(32000, validation_alias=IMAGE_TOKEN_KEYS)
    image_grid_pinpoints: _Pinpoints = Field(_DEFAULT_PINPOINTS, min_length=1)


class _VisionConfig(Config):
    image_size: PositiveInt
    patch_size: PositiveInt


class _ImageConfig(Config):
    do_resize: Literal[True] = True
    size: int | dict[str, int | None]
    crop_size: int | dict[str, int | None] | None = None
    image_grid_pinpoints: _Pinpoints = _DEFAULT_PINPOINTS


def load(checkpoint: Checkpoint, image_options: Mapping[str, str]) -> Family:
    config = checkpoint.parse(_ModelConfig)
    vision = checkpoint.parse_with_defaults(_VisionConfig, "vision_config", "clip_vision_model")
    image = checkpoint.parse_image_config(_ImageConfig)
    tile, pinpoints = vision.image_size, config.image_grid_pinpoints
    # The reference cuts tiles by the preprocessor's values and lays them out by the model's.
    if (sides := _sides(image.size) | _sides(image.crop_size)) != {tile}:
        raise SetupError(f"the preprocessor's sizes {sorted(sides)} are not the tower's {tile}")
    if set(image.image_grid_pinpoints) != set(pinpoints):
        raise SetupError("image_grid_pinpoints differ between config.json and the preprocessor")
    if any(side % tile for pinpoint in pinpoints for side in pinpoint):
        raise SetupError(f"image_grid_pinpoints are not all multiples of the tile's {tile} pixels")
    canvases = tuple(Size(width, height) for height, width in pinpoints)
    text = read_text_config(checkpoint)
    return Family(
        LlavaNextGeometry(canvases, tile, tile // vision.patch_size),
        resolve_options(Config, image_options),
        Placeholder(config.image_token_id, ("<image>",)),
        text.hidden_size,
        text.max_position_embeddings,
    )


def _sides(size: Any) -> set[int]:
    return {side for side in (size.values() if isinstance(size, dict) else [size]) if side}
