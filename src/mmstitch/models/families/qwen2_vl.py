"""The geometry of Qwen2-VL and Qwen2.5-VL: the image at its own shape, in a budget of pixels."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from pydantic import PositiveInt, ValidationInfo, field_validator

from mmstitch.errors import InvalidImageError, SetupError
from mmstitch.models.checkpoint import Checkpoint, ConfigSection, parse_config
from mmstitch.models.facts import DigestedConfig, Facts
from mmstitch.models.families.base import (
    Family,
    Geometry,
    Placeholder,
    TextConfig,
    resolve_options,
)
from mmstitch.types.layout import Grid, Layout, Rows, Size

MAX_RATIO = 200  # of the long side to the short one: a constant of the reference
# transformers' names for the budget's two ends.
BUDGET_ALIASES = {"size.shortest_edge": "min_pixels", "size.longest_edge": "max_pixels"}


@dataclass(frozen=True)
class QwenGeometry(Geometry):
    """One piece, as a grid of cells whose two-dimensional positions the language model uses."""

    facts = Facts(always=("min_pixels", "max_pixels", "patch", "merge"))

    min_pixels: int
    max_pixels: int
    patch: int  # a patch's side, in pixels
    merge: int  # a cell is this many patches a side

    @property
    def _cell(self) -> int:
        """A cell's side, in pixels."""
        return self.patch * self.merge

    def budget_frames(self) -> int:
        """How many times an image's pixels count against the budget."""
        return 1

    def size_to_fit(self, size: Size) -> Size:
        """The size that is fitted to the budget. Some families first enlarge a thin image's."""
        return size

    def layout(self, size: Size) -> Layout:
        if self._is_too_thin(size):
            raise InvalidImageError(
                f"{size} is too thin for this model: one side is over {MAX_RATIO} times the other"
            )
        cells = self._cells(size)
        patches = Grid(cells.rows * self.merge, cells.columns * self.merge)
        canvas = Size(cells.columns * self._cell, cells.rows * self._cell)
        return Layout(
            size=size,
            canvas=canvas,
            content=canvas,
            grids={"cells": cells, "patches": patches},
            parts=(Rows(cells.area, position_grid=cells),),
            pieces=1,
            patches=patches.area,
        )

    def _cells(self, size: Size) -> Grid:
        fitted = self.size_to_fit(size)
        return fit_cells(fitted, self._cell, self.min_pixels, self.max_pixels, self.budget_frames())

    def _is_too_thin(self, size: Size) -> bool:
        fitted = self.size_to_fit(size)
        return max(fitted) / min(fitted) > MAX_RATIO

    def worst_case(self) -> Size:
        sizes = (size for size in self._costly_sizes() if not self._is_too_thin(size))
        return max(sizes, key=lambda size: self._cells(size).area)

    def _costly_sizes(self) -> Iterator[Size]:
        """The sizes that fill the budget, and those that the reference's rounding takes past it."""
        cell = self._cell
        cell_cost = self.budget_frames() * cell**2
        most = self.max_pixels // cell_cost  # both in cells
        least = self.min_pixels / cell_cost
        for rows in range(math.isqrt(most), 0, -1):
            yield Size(most // rows * cell, rows * cell)
        # A shrunk image keeps one row of cells, however thin it is.
        yield Size(MAX_RATIO * cell, cell)
        # A grown one has both sides rounded up: worst where the short side just starts a new row.
        yield Size(MAX_RATIO, 1)
        for rows in range(1, math.isqrt(int(least)) + 1):
            height = max(1, rows * cell // 2)
            yield Size(max(1, math.ceil(height * least / rows**2) - 1), height)


def fit_cells(size: Size, cell: int, min_pixels: int, max_pixels: int, frames: int = 1) -> Grid:
    """The grid nearest to a size at which so many frames together are within the budget."""
    sides = (size.height, size.width)
    nearest = Grid(*(round(side / cell) for side in sides))
    nearest_pixels = frames * nearest.area * cell**2
    if nearest_pixels > max_pixels:
        excess = math.sqrt(frames * size.pixels / max_pixels)
        return Grid(*(max(1, math.floor(side / excess / cell)) for side in sides))
    if nearest_pixels < min_pixels:
        growth = math.sqrt(min_pixels / (frames * size.pixels))
        return Grid(*(math.ceil(side * growth / cell) for side in sides))
    return nearest


class _QwenModelConfig(ConfigSection):
    image_token_id: int = 151655


class QwenPatchConfig(ConfigSection):
    """The tower's patches and cells."""

    patch_size: PositiveInt
    spatial_merge_size: PositiveInt = 2


class PixelBudget(ConfigSection):
    """The processor's `size`. Despite their names, the edges are areas."""

    shortest_edge: PositiveInt | None = None
    longest_edge: PositiveInt | None = None
    # Some releases of transformers saved these here. Today's does not read them.
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None


_DEFAULT_BUDGET = PixelBudget(shortest_edge=56 * 56, longest_edge=28 * 28 * 1280)
_EDGE_NAMES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


class SavedBudget(ConfigSection):
    """The keys in which Qwen2-VL's image and video processors may have their budget."""

    size: PixelBudget | None = None
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None


class _QwenProcessorConfig(SavedBudget):
    do_resize: Literal[True] = True
    patch_size: PositiveInt = 14
    merge_size: PositiveInt = 2


class PixelBudgetOptions(ConfigSection):
    """The two options that Qwen's images and videos both have."""

    min_pixels: PositiveInt
    max_pixels: PositiveInt

    @field_validator("max_pixels")
    @classmethod
    def _is_not_under_the_least(cls, most: int, info: ValidationInfo) -> int:
        least = info.data.get("min_pixels", 0)
        if least > most:
            raise ValueError(
                f"min_pixels ({least}) is over max_pixels ({most}); both are areas in pixels"
            )
        return most


class QwenOptions(PixelBudgetOptions, DigestedConfig):
    """The image options of every family that has this geometry."""

    facts = Facts(always=("min_pixels", "max_pixels"))


def read_patch_config(checkpoint: Checkpoint, default_patch: int) -> QwenPatchConfig:
    values = {"patch_size": default_patch} | checkpoint.section("vision_config")
    return parse_config(QwenPatchConfig, values, "config.json: vision_config")


def saved_area(processor: SavedBudget, default: PixelBudget, name: str, source: str) -> int:
    """The checkpoint's min_pixels or max_pixels: the key beside `size`, or else the edge in it."""
    beside: int | None = getattr(processor, name)
    if beside:
        return beside
    size = processor.size or default
    edge_name = _EDGE_NAMES[name]
    edge: int | None = getattr(size, edge_name)
    inside: int | None = getattr(size, name)
    if inside and inside != edge:
        raise SetupError(
            f"{source}: size.{name}: transformers refuses it there; "
            f"put {name} beside size, or call it {edge_name}"
        )
    if edge is None:
        raise SetupError(f"{source}: size.{edge_name} is not set, nor is {name} beside size")
    return edge


def read_options(
    checkpoint: Checkpoint,
    image_options: Mapping[str, str],
    vision: QwenPatchConfig,
    default: PixelBudget,
) -> QwenOptions:
    """The budget in force. Raises SetupError if the processor's cells are not the tower's."""
    processor = checkpoint.parse_image_config(_QwenProcessorConfig)
    patch, merge = vision.patch_size, vision.spatial_merge_size
    if (processor.patch_size, processor.merge_size) != (patch, merge):
        raise SetupError(
            f"{checkpoint.image_config_source}: patch_size and merge_size are "
            f"{processor.patch_size} and {processor.merge_size}, but config.json's "
            f"vision_config has patch_size {patch} and spatial_merge_size {merge}"
        )
    saved_budget = {
        name: saved_area(processor, default, name, checkpoint.image_config_source)
        for name in _EDGE_NAMES
        if name not in image_options
    }
    return resolve_options(QwenOptions, image_options, **saved_budget)


def load(
    checkpoint: Checkpoint,
    image_options: Mapping[str, str],
    default_patch: int = 14,
    levels: int = 1,
) -> Family:
    """Qwen3-VL calls it too, with its own `default_patch` and DeepStack's `levels`."""
    vision = read_patch_config(checkpoint, default_patch)
    options = read_options(checkpoint, image_options, vision, _DEFAULT_BUDGET)
    if checkpoint.section("text_config"):
        text = checkpoint.parse_with_defaults(TextConfig, "text_config", "qwen2_vl_text")
    else:  # before transformers 4.52, the language model's keys stood at the top of the file
        text = checkpoint.parse(TextConfig)
    config = checkpoint.parse(_QwenModelConfig)
    geometry = QwenGeometry(
        **options.model_dump(), patch=vision.patch_size, merge=vision.spatial_merge_size
    )
    return Family(
        geometry=geometry,
        image_options=options,
        placeholder=Placeholder(config.image_token_id, ("<|image_pad|>",)),
        image_processors=("Qwen",),
        embedding_width=text.hidden_size * levels,
        context_length=text.max_position_embeddings,
        option_aliases=BUDGET_ALIASES,
        embedding_levels=levels,
        part_separator="",
    )
