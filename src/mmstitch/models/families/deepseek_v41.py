"""DeepSeek-V4.1's geometry: the image at its own shape, within a token budget."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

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

_DELIMITERS = 2  # a learned start row and a learned end row


@dataclass(frozen=True)
class DeepseekGeometry(Geometry):
    """One piece, whose rows are a start row, lines of cells, and an end row."""

    facts = Facts(always=("max_image_tokens", "min_pixels", "max_wh_ratio", "patch", "merge"))

    max_image_tokens: int
    min_pixels: int
    max_wh_ratio: float | None
    patch: int  # a patch's side, in pixels
    merge: int  # a cell is this many patches a side

    def layout(self, size: Size) -> Layout:
        width, height = self._within_bounds(size)
        patches = Grid(math.ceil(height / self.patch), math.ceil(width / self.patch))
        if _token_count(self._cells(patches)) > self.max_image_tokens:
            patches = self._within_budget(width, height)  # once, as the checkpoint's code does
        cells = self._cells(patches)
        canvas = Size(patches.columns * self.patch, patches.rows * self.patch)
        content = self._fit(size, canvas)
        require_visible(size, content)
        return Layout(
            size=size,
            canvas=canvas,
            content=content,
            grids={"patches": patches, "cells": cells},
            parts=(Rows(1, RowRole.START), *lines(cells), Rows(1, RowRole.END)),
            pieces=1,
            patches=patches.area,
        )

    def worst_case(self) -> Size:
        room = self.max_image_tokens - _DELIMITERS
        cell = self.patch * self.merge
        # For each number of lines, the widest image that fits. A line's newline takes one token.
        fullest = (Size((room // rows - 1) * cell, rows * cell) for rows in range(1, room // 2 + 1))
        # Of equals the first is the widest, which also has the most patches.
        return max(fullest, key=lambda size: _token_count(self.layout(size).grids["cells"]))

    def _cells(self, patches: Grid) -> Grid:
        return Grid(math.ceil(patches.rows / self.merge), math.ceil(patches.columns / self.merge))

    def _within_bounds(self, size: Size) -> tuple[float, float]:
        """Cap the aspect ratio, of wide images only, and scale small images up to `min_pixels`."""
        width, height = float(size.width), float(size.height)
        if self.max_wh_ratio and width > height * self.max_wh_ratio:
            width = height * self.max_wh_ratio
        if width * height < self.min_pixels:
            growth = (self.min_pixels / (width * height)) ** 0.5
            return int(width * growth), int(height * growth)
        return width, height

    def _within_budget(self, width: float, height: float) -> Grid:
        """The grid of patches that solves rows * (columns + 1) = room at the image's ratio."""
        room = self.max_image_tokens - _DELIMITERS
        ratio = height / width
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
        """The image's size on the canvas. At the ratio cap it is stretched, and else padded."""
        ratio = size.width / size.height
        canvas_ratio = canvas.width / canvas.height
        capped = self.max_wh_ratio and size.width >= self.max_wh_ratio * size.height
        if capped or ratio == canvas_ratio:
            return canvas
        if ratio > canvas_ratio:
            return Size(canvas.width, round(size.height / size.width * canvas.width))
        return Size(round(ratio * canvas.height), canvas.height)


def _token_count(cells: Grid) -> int:
    return cells.rows * (cells.columns + 1) + _DELIMITERS


def _none_by_name(value: Any) -> Any:
    """Options come from the command line as text."""
    return None if value in ("null", "none") else value


class _DeepseekModelConfig(ConfigSection):
    image_token_id: int


class _DeepseekOptions(DigestedConfig):
    facts = Facts(always=("max_image_tokens", "min_pixels", "max_wh_ratio"))

    max_image_tokens: int = Field(ge=_DELIMITERS + 2, le=16384)
    min_pixels: NonNegativeInt
    max_wh_ratio: Annotated[
        Annotated[float, Field(ge=1, allow_inf_nan=False)] | None, BeforeValidator(_none_by_name)
    ] = None


class _DeepseekPatchConfig(ConfigSection):
    patch_size: PositiveInt
    downsample_ratio: PositiveInt


def load(checkpoint: Checkpoint, image_options: Mapping[str, str]) -> Family:
    saved = checkpoint.parse(_DeepseekOptions, "vision_config")
    vision = checkpoint.parse(_DeepseekPatchConfig, "vision_config")
    options = resolve_options(_DeepseekOptions, image_options, **saved.model_dump())
    text = checkpoint.parse(TextConfig, "text_config")
    config = checkpoint.parse(_DeepseekModelConfig)
    geometry = DeepseekGeometry(
        max_image_tokens=options.max_image_tokens,
        min_pixels=options.min_pixels,
        max_wh_ratio=options.max_wh_ratio,
        patch=vision.patch_size,
        merge=vision.downsample_ratio,
    )
    spellings = ("<｜deepseek_image｜>", "<｜image｜>")  # the checkpoint's, and deepseek-recipe's
    return Family(
        geometry=geometry,
        image_options=options,
        placeholder=Placeholder(config.image_token_id, spellings),
        embedding_width=text.hidden_size,
        context_length=text.max_position_embeddings,
        part_separator="\n\n",
        control_tokens=("<｜latest_reminder｜>", "｜DSML｜"),
        fallback_template=files(__package__).joinpath("deepseek_v41.jinja").read_text("utf-8"),
        orders_tool_results=True,
    )
