"""Qwen2-VL and Qwen2.5-VL: the picture at its own shape, inside a budget of pixels."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from pydantic import PositiveInt

from mmstitch.errors import InvalidImageError, SetupError
from mmstitch.models.checkpoint import Checkpoint, Config, parse_config
from mmstitch.models.families.base import (
    Family,
    Geometry,
    Placeholder,
    TextConfig,
    resolve_options,
)
from mmstitch.types.layout import Grid, Layout, Rows, Size

_MOST_RATIO = 200  # a constant of the reference


@dataclass(frozen=True)
class QwenGeometry(Geometry):
    min_pixels: int
    max_pixels: int
    patch: int
    merge: int  # a cell is this many patches a side

    @property
    def _cell(self) -> int:
        return self.patch * self.merge

    def layout(self, size: Size) -> Layout:
        if max(size) / min(size) > _MOST_RATIO:
            raise InvalidImageError(
                f"{size} is too thin for this model: one side is over {_MOST_RATIO} times the other"
            )
        cells = self._cells(size)
        patches = Grid(cells.rows * self.merge, cells.columns * self.merge)
        canvas = Size(cells.columns * self._cell, cells.rows * self._cell)
        parts = (Rows(cells.area, position_grid=cells),)
        grids = {"cells": cells, "patches": patches}
        return Layout(size, canvas, canvas, grids, parts, pieces=1, patches=patches.area)

    def _cells(self, size: Size) -> Grid:
        cell, sides = self._cell, (size.height, size.width)
        nearest = Grid(*(round(side / cell) for side in sides))
        if nearest.area * cell**2 > self.max_pixels:
            excess = math.sqrt(size.pixels / self.max_pixels)
            return Grid(*(max(1, math.floor(side / excess / cell)) for side in sides))
        if nearest.area * cell**2 < self.min_pixels:
            growth = math.sqrt(self.min_pixels / size.pixels)
            return Grid(*(math.ceil(side * growth / cell) for side in sides))
        return nearest

    def worst_case(self) -> Size:
        sizes = (size for size in self._costly_sizes() if max(size) / min(size) <= _MOST_RATIO)
        return max(sizes, key=lambda size: self._cells(size).area)

    def _costly_sizes(self) -> Iterator[Size]:
        """Those that fill the budget, and those that the reference's rounding takes past it."""
        cell = self._cell
        most, least = self.max_pixels // cell**2, self.min_pixels / cell**2
        for rows in range(math.isqrt(most), 0, -1):
            yield Size(most // rows * cell, rows * cell)
        # A shrunk picture keeps one row of cells, however thin it is.
        yield Size(_MOST_RATIO * cell, cell)
        # A grown one has both sides rounded up: worst where the short side just starts a new row.
        yield Size(_MOST_RATIO, 1)
        for rows in range(1, math.isqrt(int(least)) + 1):
            height = max(1, rows * cell // 2)
            yield Size(max(1, math.ceil(height * least / rows**2) - 1), height)


class _ModelConfig(Config):
    image_token_id: int = 151655


class _VisionConfig(Config):
    patch_size: PositiveInt
    spatial_merge_size: PositiveInt = 2


class _Budget(Config):
    shortest_edge: PositiveInt = 56 * 56  # despite their names, both are areas
    longest_edge: PositiveInt = 28 * 28 * 1280


class _ImageConfig(Config):
    do_resize: Literal[True] = True
    patch_size: PositiveInt = 14
    merge_size: PositiveInt = 2
    size: _Budget | None = None
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None


class _Options(Config):
    min_pixels: PositiveInt
    max_pixels: PositiveInt


def load(
    checkpoint: Checkpoint,
    image_options: Mapping[str, str],
    default_patch: int = 14,
    levels: int = 1,
) -> Family:
    values = {"patch_size": default_patch} | checkpoint.section("vision_config")
    vision = parse_config(_VisionConfig, values, "config.json: vision_config")
    image = checkpoint.parse_image_config(_ImageConfig)
    patch, merge = vision.patch_size, vision.spatial_merge_size
    if (image.patch_size, image.merge_size) != (patch, merge):
        raise SetupError(
            f"the preprocessor has patch_size {image.patch_size} and merge_size "
            f"{image.merge_size}, but the tower has {patch} and {merge}"
        )
    budget = image.size or _Budget()
    options = resolve_options(
        _Options,
        image_options,
        min_pixels=image.min_pixels or budget.shortest_edge,
        max_pixels=image.max_pixels or budget.longest_edge,
    )
    if options.min_pixels > options.max_pixels:
        raise SetupError(
            f"the image option min_pixels ({options.min_pixels}) is over max_pixels "
            f"({options.max_pixels}); both are areas in pixels"
        )
    # Before transformers 4.52, the language model's keys stood at the top of the file.
    text = (
        checkpoint.parse_with_defaults(TextConfig, "text_config", "qwen2_vl_text")
        if checkpoint.section("text_config")
        else checkpoint.parse(TextConfig)
    )
    return Family(
        QwenGeometry(options.min_pixels, options.max_pixels, patch, merge),
        options,
        Placeholder(checkpoint.parse(_ModelConfig).image_token_id, ("<|image_pad|>",)),
        text.hidden_size * levels,
        text.max_position_embeddings,
        embedding_levels=levels,
        part_separator="",
    )
