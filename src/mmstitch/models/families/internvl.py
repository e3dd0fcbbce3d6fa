"""InternVL's geometry: the image stretched over the grid of tiles that is nearest to its shape."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import AliasPath, BeforeValidator, Field, PositiveInt, ValidationInfo, field_validator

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

START = Token("<img>")
END = Token("</img>")
_MOST_TILES = 256  # that an option may ask for: each image is compared with every grid


@dataclass(frozen=True)
class InternVlGeometry(Geometry):
    """Square tiles in reading order and, if there are several, a view of the whole image."""

    facts = Facts(always=("crop_to_patches", "min_patches", "max_patches", "tile", "side", "merge"))

    # The options have transformers' names, in which a "patch" is a tile.
    crop_to_patches: bool
    min_patches: int
    max_patches: int
    tile: int  # a tile's side, in pixels
    side: int  # patches along a tile's side
    merge: int  # a cell is this many patches a side

    @property
    def tile_rows(self) -> int:
        return (self.side // self.merge) ** 2

    def layout(self, size: Size) -> Layout:
        tiles = self._nearest_grid(size) if self.crop_to_patches else Grid(1, 1)
        pieces = tiles.area + 1 if tiles.area > 1 else 1
        canvas = Size(tiles.columns * self.tile, tiles.rows * self.tile)
        return Layout(
            size=size,
            canvas=canvas,
            content=canvas,
            grids={"tiles": tiles},
            parts=(START, Rows(pieces * self.tile_rows), END),
            pieces=pieces,
            patches=pieces * self.side**2,
        )

    def worst_case(self) -> Size:
        return Size(self.max_patches * self.tile, self.tile)

    def _nearest_grid(self, size: Size) -> Grid:
        """Of equally near grids, the largest that the image's pixels more than half fill."""
        shape = size.width / size.height

        def distance(grid: Grid) -> float:
            return abs(shape - grid.columns / grid.rows)

        grids = _grids(self.min_patches, self.max_patches)
        least = min(map(distance, grids))
        nearest = [grid for grid in grids if distance(grid) == least]
        filled = [grid for grid in nearest if 2 * size.pixels > grid.area * self.tile**2]
        return filled[-1] if filled else nearest[0]


@lru_cache(maxsize=16)
def _grids(least: int, most: int) -> tuple[Grid, ...]:
    """Every grid of `least` to `most` tiles: the smallest first, and of those the narrowest."""
    return tuple(
        Grid(count // columns, columns)
        for count in range(least, most + 1)
        for columns in range(1, count + 1)
        if count % columns == 0
    )


def _one_side(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    if len(value) != 2 or value[0] != value[1]:
        raise ValueError(f"{value} is not a square")
    return value[0]


SquareSide = Annotated[PositiveInt, BeforeValidator(_one_side)]  # saved as 14, or as [14, 14]


class _InternVlModelConfig(ConfigSection):
    image_token_id: int = 151667
    downsample_ratio: float = Field(0.5, gt=0, le=1)


class _InternVlPatchConfig(ConfigSection):
    model_type: Literal["internvl_vision"] = "internvl_vision"
    patch_size: SquareSide = 14


class _InternVlProcessorConfig(ConfigSection):
    do_resize: Literal[True] = True
    width: PositiveInt = Field(validation_alias=AliasPath("size", "width"))
    height: PositiveInt = Field(validation_alias=AliasPath("size", "height"))
    min_patches: PositiveInt = 1
    max_patches: PositiveInt = 12


class _InternVlOptions(DigestedConfig):
    facts = Facts(always=("crop_to_patches", "min_patches", "max_patches"))

    # transformers' processor turns it on, although the released checkpoints' files say false.
    crop_to_patches: bool = True
    min_patches: PositiveInt
    max_patches: int = Field(gt=0, le=_MOST_TILES)

    @field_validator("max_patches")
    @classmethod
    def _is_not_under_the_least(cls, most: int, info: ValidationInfo) -> int:
        least = info.data.get("min_patches", 0)
        if least > most:
            raise ValueError(f"min_patches ({least}) is over max_patches ({most})")
        return most


def load(checkpoint: Checkpoint, image_options: Mapping[str, str]) -> Family:
    config = checkpoint.parse(_InternVlModelConfig)
    vision = checkpoint.parse(_InternVlPatchConfig, "vision_config")
    processor = checkpoint.parse_image_config(_InternVlProcessorConfig)
    tile = processor.width
    if processor.height != tile:
        raise SetupError(f"{checkpoint.image_config_source}: size is not a square")
    side = tile // vision.patch_size
    merge = 1 / config.downsample_ratio
    if not side or not merge.is_integer() or side % merge:
        raise SetupError(
            f"config.json: {side}x{side} patches do not merge evenly at a downsample_ratio of "
            f"{config.downsample_ratio}"
        )
    options = resolve_options(
        _InternVlOptions,
        image_options,
        min_patches=processor.min_patches,
        max_patches=processor.max_patches,
    )
    text = checkpoint.parse_with_defaults(TextConfig, "text_config", "qwen2")
    return Family(
        geometry=InternVlGeometry(**options.model_dump(), tile=tile, side=side, merge=int(merge)),
        image_options=options,
        placeholder=Placeholder(config.image_token_id, ("<IMG_CONTEXT>",)),
        image_processors=("GotOcr2",),
        embedding_width=text.hidden_size,
        context_length=text.max_position_embeddings,
        control_tokens=(START.spelling, END.spelling),
        named_tokens={"start_image_token": START.spelling, "end_image_token": END.spelling},
    )
