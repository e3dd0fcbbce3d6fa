"""Idefics3 and SmolVLM: a grid of square tiles, then one view of the whole picture."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from pydantic import AliasPath, Field, PositiveInt

from mmstitch.errors import SetupError
from mmstitch.models.checkpoint import Checkpoint, Config
from mmstitch.models.families.base import (
    Family,
    Geometry,
    Placeholder,
    read_text_config,
    require_visible,
    resolve_options,
)
from mmstitch.types.layout import Grid, Layout, Part, Rows, Size, Text, Token

_LONGEST_EDGE_CAP = 4096  # a constant of the reference's image processor
_FENCE = Token("<fake_token_around_image>")


@dataclass(frozen=True)
class Idefics3Geometry(Geometry):
    longest_edge: int
    do_image_splitting: bool
    tile: int
    patch: int
    merge: int  # a square of this many patches a side becomes one row

    def scaled(self, size: Size) -> Size:
        """The first resize: the long side to `longest_edge`, the short side to an even length."""
        long = self.longest_edge
        width, height = _with_long_side(size, long)
        if size.width >= size.height:
            return Size(long, max(1, height + height % 2))
        return Size(max(1, width + width % 2), long)

    def _tiles(self, size: Size) -> Grid:
        if not self.do_image_splitting:
            return Grid(1, 1)
        scaled = self.scaled(size)
        stretched = _with_long_side(scaled, math.ceil(max(scaled) / self.tile) * self.tile)
        return Grid(math.ceil(stretched.height / self.tile), math.ceil(stretched.width / self.tile))

    def layout(self, size: Size) -> Layout:
        tiles = self._tiles(size)
        canvas = Size(tiles.columns * self.tile, tiles.rows * self.tile)
        require_visible(size, canvas)
        if tiles.area == 1:  # it would repeat the whole view
            tiles = Grid(0, 0)

        side = self.tile // self.patch
        features = Rows((side // self.merge) ** 2)
        # The markers are text because only some of the family's vocabularies have them as tokens.
        parts: list[Part] = []
        for row in range(1, tiles.rows + 1):
            for column in range(1, tiles.columns + 1):
                parts += [_FENCE, Text(f"<row_{row}_col_{column}>"), features]
            parts.append(Text("\n\n" if row == tiles.rows else "\n"))
        parts += [_FENCE, Text("<global-img>"), features, _FENCE]

        pieces = tiles.area + 1
        return Layout(
            size, canvas, canvas, {"tiles": tiles}, tuple(parts), pieces, pieces * side**2
        )

    def worst_case(self) -> Size:
        return Size(self.longest_edge, self.longest_edge)


def _with_long_side(size: Size, long: int) -> Size:
    ratio = size.width / size.height
    if size.width >= size.height:
        return Size(long, int(long / ratio))
    return Size(int(long * ratio), long)


class _ModelConfig(Config):
    image_token_id: int = 128257
    scale_factor: PositiveInt = 2


class _VisionConfig(Config):
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 32


class _ImageConfig(Config):
    do_resize: Literal[True] = True
    do_image_splitting: bool = True
    longest_edge: int = Field(1456, validation_alias=AliasPath("size", "longest_edge"))
    tile: PositiveInt = Field(364, validation_alias=AliasPath("max_image_size", "longest_edge"))


class _Options(Config):
    # Even, or rounding the short side up could make it the longer one.
    longest_edge: int = Field(gt=0, le=_LONGEST_EDGE_CAP, multiple_of=2)
    do_image_splitting: bool


def load(checkpoint: Checkpoint, image_options: Mapping[str, str]) -> Family:
    config = checkpoint.parse(_ModelConfig)
    vision = checkpoint.parse(_VisionConfig, "vision_config")
    image = checkpoint.parse_image_config(_ImageConfig)
    if image.tile != vision.image_size:
        raise SetupError(
            f"the preprocessor cuts tiles of {image.tile} pixels, "
            f"but the tower takes {vision.image_size}"
        )
    options = resolve_options(
        _Options,
        image_options,
        longest_edge=image.longest_edge,
        do_image_splitting=image.do_image_splitting,
    )
    text = read_text_config(checkpoint)
    return Family(
        Idefics3Geometry(
            options.longest_edge,
            options.do_image_splitting,
            image.tile,
            vision.patch_size,
            config.scale_factor,
        ),
        options,
        Placeholder(config.image_token_id, ("<image>",)),
        text.hidden_size,
        text.max_position_embeddings,
    )
