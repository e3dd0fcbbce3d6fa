"""DeepSeek-V4.1: the picture at its own shape, within a token budget, between delimiters."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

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

_DELIMITERS = 2  # the start and the end


@dataclass(frozen=True)
class DeepseekGeometry(Geometry):
    max_image_tokens: int
    min_pixels: int
    max_wh_ratio: float | None
    patch: int
    merge: int  # a cell is this many patches a side

    def layout(self, size: Size) -> Layout:
        width, height = self._within_bounds(size)
        patches = Grid(math.ceil(height / self.patch), math.ceil(width / self.patch))
        if _cost(self._cells(patches)) > self.max_image_tokens:
            patches = self._within_budget(width, height)  # once, as the checkpoint's code does
        cells = self._cells(patches)
        canvas = Size(patches.columns * self.patch, patches.rows * self.patch)
        content = self._fit(size, canvas)
        require_visible(size, content)
        parts = (Rows(1, RowRole.START), *lines(cells), Rows(1, RowRole.END))
        grids = {"patches": patches, "cells": cells}
        return Layout(size, canvas, content, grids, parts, pieces=1, patches=patches.area)

    def worst_case(self) -> Size:
        room, cell = self.max_image_tokens - _DELIMITERS, self.patch * self.merge
        fullest = (Size((room // rows - 1) * cell, rows * cell) for rows in range(1, room // 2 + 1))
        # Of equals the first is the widest, which also has the most patches.
        return max(fullest, key=lambda size: _cost(self.layout(size).grids["cells"]))

    def _cells(self, patches: Grid) -> Grid:
        return Grid(math.ceil(patches.rows / self.merge), math.ceil(patches.columns / self.merge))

    def _within_bounds(self, size: Size) -> tuple[float, float]:
        """Only wide pictures are capped. Small ones grow."""
        width, height = float(size.width), float(size.height)
        if self.max_wh_ratio and width > height * self.max_wh_ratio:
            width = height * self.max_wh_ratio
        if width * height < self.min_pixels:
            growth = (self.min_pixels / (width * height)) ** 0.5
            return int(width * growth), int(height * growth)
        return width, height

    def _within_budget(self, width: float, height: float) -> Grid:
        """Solve rows * (columns + 1) = room at the picture's ratio."""
        room, ratio = self.max_image_tokens - _DELIMITERS, height / width
        columns = math.sqrt(room / ratio + 0.25) - 0.5
        rows = columns * ratio
        if columns < 1:
            return Grid(self.merge * (room // 2), self.merge)
        if rows < 1:
            return Grid(self.merge, self.merge * (room - 1))
        cell = self.patch * self.merge
        zoom = min(math.floor(columns) * cell / width, math.floor(rows) * cell / height)
        return Grid(math.floor(height * zoom / self.patch), math.floor(width * zoom / self.patch))

    def _fit(self, size: Size, canvas: Size) -> Size:
        """A picture at the ratio cap is stretched. Any other keeps its shape, and is padded."""
        ratio, canvas_ratio = size.width / size.height, canvas.width / canvas.height
        capped = self.max_wh_ratio and size.width >= self.max_wh_ratio * size.height
        if capped or ratio == canvas_ratio:
            return canvas
        if ratio > canvas_ratio:
            return Size(canvas.width, round(size.height / size.width * canvas.width))
        return Size(round(ratio * canvas.height), canvas.height)


def _cost(cells: Grid) -> int:
    return cells.rows * (cells.columns + 1) + _DELIMITERS


def _none_by_name(value: Any) -> Any:
    return None if value in ("null", "none") else value


class _ModelConfig(Config):
    image_token_id: int


class _Options(Config):
    max_image_tokens: int = Field(ge=_DELIMITERS + 2, le=16384)
    min_pixels: NonNegativeInt
    max_wh_ratio: Annotated[
        Annotated[float, Field(ge=1, allow_inf_nan=False)] | None, BeforeValidator(_none_by_name)
    ] = None


class _VisionConfig(_Options):
    patch_size: PositiveInt
    downsample_ratio: PositiveInt


def load(checkpoint: Checkpoint, image_options: Mapping[str, str]) -> Family:
    vision = checkpoint.parse(_VisionConfig, "vision_config")
    options = resolve_options(_Options, image_options, **vision.model_dump())
    text = checkpoint.parse(TextConfig, "text_config")
    spellings = ("<｜deepseek_image｜>", "<｜image｜>")  # the checkpoint's, and deepseek-recipe's
    control_tokens = ("<｜latest_reminder｜>", "｜DSML｜")
    return Family(
        DeepseekGeometry(
            **options.model_dump(), patch=vision.patch_size, merge=vision.downsample_ratio
        ),
        options,
        Placeholder(checkpoint.parse(_ModelConfig).image_token_id, spellings),
        text.hidden_size,
        text.max_position_embeddings,
        part_separator="\n\n",
        control_tokens=control_tokens,
        fallback_template=files(__package__).joinpath("deepseek_v41.jinja").read_text("utf-8"),
    )
