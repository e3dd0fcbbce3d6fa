"""Gemma 4's geometry: the image at its own shape, scaled up or down to fill a budget of rows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import AfterValidator, PositiveInt

from mmstitch.errors import SetupError
from mmstitch.models.checkpoint import Checkpoint, ConfigSection
from mmstitch.models.facts import DigestedConfig, Facts
from mmstitch.models.families.base import (
    Family,
    Geometry,
    Placeholder,
    TextConfig,
    resolve_options,
)
from mmstitch.types.layout import Grid, Layout, Rows, Size, Token

START = Token("<|image>")
END = Token("<image|>")
_BUDGETS = (70, 140, 280, 560, 1120)  # the reference takes no other


@dataclass(frozen=True)
class Gemma4Geometry(Geometry):
    """One piece, as the largest grid of cells of the image's shape that the budget allows."""

    facts = Facts(always=("max_soft_tokens", "patch", "merge"), left_out=("bidirectional",))

    max_soft_tokens: int  # the most rows
    patch: int  # a patch's side, in pixels
    merge: int  # a cell is this many patches a side
    bidirectional: bool  # whether the language model attends both ways within an image

    @property
    def _cell(self) -> int:
        """A cell's side, in pixels."""
        return self.patch * self.merge

    def layout(self, size: Size) -> Layout:
        cells = self._cells(size)
        return self.layout_on(size, Size(cells.columns * self._cell, cells.rows * self._cell))

    def layout_on(self, size: Size, canvas: Size) -> Layout:
        """The layout of an image or a frame whose canvas is chosen already."""
        cells = Grid(canvas.height // self._cell, canvas.width // self._cell)
        patches = Grid(cells.rows * self.merge, cells.columns * self.merge)
        return Layout(
            size=size,
            canvas=canvas,
            content=canvas,
            grids={"cells": cells, "patches": patches},
            parts=(START, Rows(cells.area, bidirectional=self.bidirectional), END),
            pieces=1,
            patches=patches.area,
        )

    def worst_case(self) -> Size:
        """The squarest grid that fills the budget."""
        most = self.max_soft_tokens
        rows = max(rows for rows in range(1, math.isqrt(most) + 1) if most % rows == 0)
        return Size(most // rows * self._cell, rows * self._cell)

    def _cells(self, size: Size) -> Grid:
        zoom = math.sqrt(self.max_soft_tokens * self._cell**2 / size.pixels)
        rows = math.floor(zoom * size.height / self._cell)
        columns = math.floor(zoom * size.width / self._cell)
        if rows and columns:
            return Grid(rows, columns)
        # Too thin for one line of cells at that scale, it gets one line all the same.
        length = min(max(size) // min(size), self.max_soft_tokens)
        return Grid(length, 1) if rows else Grid(1, length)


def _known_budget(rows: int) -> int:
    if rows not in _BUDGETS:
        raise ValueError(f"{rows} is not one of {', '.join(map(str, _BUDGETS))}")
    return rows


RowBudget = Annotated[int, AfterValidator(_known_budget)]


class _Gemma4ModelConfig(ConfigSection):
    image_token_id: int = 258880


class _Gemma4TextConfig(TextConfig):
    hidden_size: PositiveInt = 2304
    max_position_embeddings: PositiveInt = 131072
    use_bidirectional_attention: Literal["vision"] | None = None  # with "all", it cannot generate


class Gemma4CellConfig(ConfigSection):
    """The two sizes that the tower and its preprocessors must agree on."""

    patch_size: PositiveInt = 16
    pooling_kernel_size: PositiveInt = 3


class _Gemma4GridConfig(Gemma4CellConfig):
    position_embedding_size: PositiveInt = 10240


class Gemma4ProcessorConfig(Gemma4CellConfig):
    """The image processor's keys, which the video processor has too."""

    do_resize: Literal[True] = True
    max_soft_tokens: RowBudget = 280


class _Gemma4Options(DigestedConfig):
    facts = Facts(always=("max_soft_tokens",))

    max_soft_tokens: RowBudget


def read_geometry(
    checkpoint: Checkpoint, processor: Gemma4ProcessorConfig, source: str, max_soft_tokens: int
) -> Gemma4Geometry:
    """Raises SetupError unless the tower takes what the processor, read from `source`, gives."""
    if not checkpoint.section("vision_config"):
        raise SetupError("config.json has no vision_config, so this Gemma 4 takes no images")
    vision = checkpoint.parse(_Gemma4GridConfig, "vision_config")
    patch, merge = vision.patch_size, vision.pooling_kernel_size
    if (processor.patch_size, processor.pooling_kernel_size) != (patch, merge):
        raise SetupError(
            f"{source}: patch_size and pooling_kernel_size are {processor.patch_size} and "
            f"{processor.pooling_kernel_size}, but config.json's vision_config has "
            f"{patch} and {merge}"
        )
    longest_side = max_soft_tokens * merge  # in patches
    if longest_side > vision.position_embedding_size:
        raise SetupError(
            "config.json: vision_config: position_embedding_size is "
            f"{vision.position_embedding_size}, but at max_soft_tokens {max_soft_tokens} "
            f"a side has up to {longest_side} patches"
        )
    text = checkpoint.parse(_Gemma4TextConfig, "text_config")
    return Gemma4Geometry(
        max_soft_tokens=max_soft_tokens,
        patch=patch,
        merge=merge,
        bidirectional=text.use_bidirectional_attention == "vision",
    )


def load(checkpoint: Checkpoint, image_options: Mapping[str, str]) -> Family:
    processor = checkpoint.parse_image_config(Gemma4ProcessorConfig)
    options = resolve_options(
        _Gemma4Options, image_options, max_soft_tokens=processor.max_soft_tokens
    )
    text = checkpoint.parse(_Gemma4TextConfig, "text_config")
    config = checkpoint.parse(_Gemma4ModelConfig)
    return Family(
        geometry=read_geometry(
            checkpoint, processor, checkpoint.image_config_source, options.max_soft_tokens
        ),
        image_options=options,
        placeholder=Placeholder(config.image_token_id, ("<|image|>",)),
        image_processors=("Gemma4",),
        embedding_width=text.hidden_size,
        context_length=text.max_position_embeddings,
        part_separator="",
        control_tokens=(START.spelling, END.spelling),
        named_tokens={"boi_token": START.spelling, "eoi_token": END.spelling},
    )
