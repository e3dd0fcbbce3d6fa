"""The geometry of Idefics3, SmolVLM and SmolVLM2: square tiles, then a view of the whole image."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from pydantic import Field, PositiveInt

from mmstitch.errors import SetupError
from mmstitch.models.checkpoint import Checkpoint, ConfigSection
from mmstitch.models.facts import DigestedConfig, Facts
from mmstitch.models.families.base import (
    Family,
    Geometry,
    Placeholder,
    read_text_config,
    require_visible,
    resolve_options,
)
from mmstitch.models.families.size_forms import LongestEdge
from mmstitch.types.layout import Grid, Layout, Part, Rows, Size, Text, Token

LONGEST_EDGE_CAP = 4096  # a constant of the reference's image processor
_BOUNDARY = Token("<fake_token_around_image>")


@dataclass(frozen=True)
class Idefics3Geometry(Geometry):
    """A grid of tiles, each after a marker of its row and column, and then the whole view."""

    facts = Facts(always=("longest_edge", "do_image_splitting", "tile", "patch", "merge"))

    longest_edge: int
    do_image_splitting: bool
    tile: int  # a tile's side, in pixels
    patch: int  # a patch's side, in pixels
    merge: int  # a cell is this many patches a side

    def _scaled(self, size: Size) -> Size:
        """The first resize: the long side to `longest_edge`, the short side to an even length."""
        long = self.longest_edge
        width, height = _with_long_side(size, long)
        if size.width >= size.height:
            return Size(long, max(1, height + height % 2))
        return Size(max(1, width + width % 2), long)

    def _tiles(self, size: Size) -> Grid:
        if not self.do_image_splitting:
            return Grid(1, 1)
        scaled = self._scaled(size)
        long_side = math.ceil(max(scaled) / self.tile) * self.tile
        stretched = _with_long_side(scaled, long_side)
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
                parts += [_BOUNDARY, Text(f"<row_{row}_col_{column}>"), features]
            parts.append(Text("\n\n" if row == tiles.rows else "\n"))
        parts += [_BOUNDARY, Text("<global-img>"), features, _BOUNDARY]

        pieces = tiles.area + 1
        return Layout(
            size=size,
            canvas=canvas,
            content=canvas,
            grids={"tiles": tiles},
            parts=tuple(parts),
            pieces=pieces,
            patches=pieces * side**2,
            first_resize=self._scaled(size),
        )

    def worst_case(self) -> Size:
        return Size(self.longest_edge, self.longest_edge)


def _with_long_side(size: Size, long: int) -> Size:
    ratio = size.width / size.height
    if size.width >= size.height:
        return Size(long, int(long / ratio))
    return Size(int(long * ratio), long)


class _Idefics3ModelConfig(ConfigSection):
    image_token_id: int = 128257
    scale_factor: PositiveInt = 2


class _Idefics3PatchConfig(ConfigSection):
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 32


class _Idefics3ProcessorConfig(ConfigSection):
    do_resize: Literal[True] = True
    do_image_splitting: bool = True
    longest_edge: LongestEdge = Field(1456, validation_alias="size")
    tile: LongestEdge = Field(364, validation_alias="max_image_size")


class _Idefics3Options(DigestedConfig):
    facts = Facts(always=("longest_edge", "do_image_splitting"))

    # Even, or rounding the short side up could make it the longer one.
    longest_edge: int = Field(gt=0, le=LONGEST_EDGE_CAP, multiple_of=2)
    do_image_splitting: bool


def load(checkpoint: Checkpoint, image_options: Mapping[str, str]) -> Family:
    config = checkpoint.parse(_Idefics3ModelConfig)
    vision = checkpoint.parse(_Idefics3PatchConfig, "vision_config")
    processor = checkpoint.parse_image_config(_Idefics3ProcessorConfig)
    if processor.tile != vision.image_size:
        raise SetupError(
            f"{checkpoint.image_config_source}: max_image_size cuts tiles of {processor.tile} "
            f"pixels, but config.json's vision_config has image_size {vision.image_size}"
        )
    options = resolve_options(
        _Idefics3Options,
        image_options,
        longest_edge=processor.longest_edge,
        do_image_splitting=processor.do_image_splitting,
    )
    text = read_text_config(checkpoint)
    geometry = Idefics3Geometry(
        longest_edge=options.longest_edge,
        do_image_splitting=options.do_image_splitting,
        tile=processor.tile,
        patch=vision.patch_size,
        merge=config.scale_factor,
    )
    return Family(
        geometry=geometry,
        image_options=options,
        placeholder=Placeholder(config.image_token_id, ("<image>",)),
        image_processors=("Idefics3", "SmolVLM"),
        embedding_width=text.hidden_size,
        context_length=text.max_position_embeddings,
        option_aliases={"size.longest_edge": "longest_edge"},
    )
