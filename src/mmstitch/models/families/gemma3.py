"""Gemma 3: one square view of the picture and, with pan and scan, one of each crop."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from pydantic import AliasPath, Field, PositiveInt

from mmstitch.errors import SetupError
from mmstitch.models.checkpoint import Checkpoint, Config
from mmstitch.models.families.base import (
    IMAGE_TOKEN_KEYS,
    Family,
    Geometry,
    Placeholder,
    TextConfig,
    require_visible,
    resolve_options,
)
from mmstitch.types.layout import Grid, Layout, Part, Rows, Size, Text, Token

_START, _END, _BREAK = Token("<start_of_image>"), Token("<end_of_image>"), Text("\n\n")
# The model was trained with these words around the views of a cropped picture.
_BEFORE_WHOLE = Text("Here is the original image ")
_BEFORE_CROPS = Text(" and here are some crops to help you see better")


@dataclass(frozen=True)
class Gemma3Geometry(Geometry):
    do_pan_and_scan: bool
    pan_and_scan_min_crop_size: int
    pan_and_scan_max_num_crops: int
    pan_and_scan_min_ratio_to_activate: float
    tile: int
    patch: int
    merge: int  # a square of this many patches a side becomes one row

    def crops(self, size: Size) -> list[tuple[int, int, int, int]]:
        """Each as (left, top, right, bottom): equal steps along the long side, the last cut off."""
        long, short, least = max(size), min(size), self.pan_and_scan_min_crop_size
        if not self.do_pan_and_scan or long / short < self.pan_and_scan_min_ratio_to_activate:
            return []
        count = max(2, min(math.floor(long / short + 0.5), long // least))
        count = min(count, self.pan_and_scan_max_num_crops)
        step = math.ceil(long / count)
        if min(step, short) < least:
            return []
        require_visible(size, Size(long - step * (count - 1), short))
        ends = [(step * index, min(long, step * (index + 1))) for index in range(count)]
        if size.width >= size.height:
            return [(start, 0, end, short) for start, end in ends]
        return [(0, start, short, end) for start, end in ends]

    def layout(self, size: Size) -> Layout:
        side, count = self.tile // self.patch, len(self.crops(size))
        rows = Rows((side // self.merge) ** 2, bidirectional=True)
        view: tuple[Part, ...] = (_BREAK, _START, rows, _END, _BREAK)
        parts, crops = view, Grid(0, 0)
        if count:
            parts = (_BEFORE_WHOLE, *view, _BEFORE_CROPS, *(Text(" "), *view) * count)
            crops = Grid(1, count) if size.width >= size.height else Grid(count, 1)
        canvas, pieces = Size(self.tile, self.tile), 1 + count
        return Layout(size, canvas, canvas, {"tiles": crops}, parts, pieces, pieces * side**2)

    def worst_case(self) -> Size:
        if not self.do_pan_and_scan:
            return Size(self.tile, self.tile)
        ratio = max(self.pan_and_scan_max_num_crops, self.pan_and_scan_min_ratio_to_activate)
        side = self.pan_and_scan_min_crop_size
        return Size(side * math.ceil(ratio), side)


class _ModelConfig(Config):
    image_token_id: int = Field(262144, validation_alias=IMAGE_TOKEN_KEYS)
    mm_tokens_per_image: PositiveInt = 256


class _TextConfig(TextConfig):
    hidden_size: PositiveInt = 2304
    max_position_embeddings: PositiveInt = 131072


class _VisionConfig(Config):
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 16


class _ImageConfig(Config):
    do_resize: Literal[True] = True
    width: int = Field(224, validation_alias=AliasPath("size", "width"))
    height: int = Field(224, validation_alias=AliasPath("size", "height"))


class _Options(Config):
    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: PositiveInt = 256
    pan_and_scan_max_num_crops: int = Field(4, gt=0, le=256)
    pan_and_scan_min_ratio_to_activate: float = Field(1.2, ge=1, le=256)


def load(checkpoint: Checkpoint, image_options: Mapping[str, str]) -> Family:
    config = checkpoint.parse(_ModelConfig)
    vision = checkpoint.parse(_VisionConfig, "vision_config")
    image, tile = checkpoint.parse_image_config(_ImageConfig), vision.image_size
    if (view := Size(image.width, image.height)) != (tile, tile):
        raise SetupError(f"the preprocessor resizes to {view}, but the tower takes {tile}x{tile}")
    side, cells = tile // vision.patch_size, math.isqrt(config.mm_tokens_per_image)
    if cells**2 != config.mm_tokens_per_image or side % cells:
        raise SetupError(
            f"{side}x{side} patches do not pool evenly into {config.mm_tokens_per_image} rows"
        )
    saved = {name: value for name, value in checkpoint.image_config.items() if value is not None}
    options = resolve_options(_Options, image_options, **saved)
    text = checkpoint.parse(_TextConfig, "text_config")
    return Family(
        Gemma3Geometry(
            **options.model_dump(), tile=tile, patch=vision.patch_size, merge=side // cells
        ),
        options,
        Placeholder(config.image_token_id, ("<image_soft_token>",), marker=_START.spelling),
        text.hidden_size,
        text.max_position_embeddings,
        part_separator="",
        control_tokens=(_START.spelling, _END.spelling),
    )
