"""Gemma 3's geometry: a square view of the image and, with pan and scan, one of each crop."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from pydantic import Field, PositiveInt

from mmstitch.errors import SetupError
from mmstitch.models.checkpoint import Checkpoint, ConfigSection
from mmstitch.models.facts import DigestedConfig, Facts
from mmstitch.models.families.base import (
    IMAGE_TOKEN_KEYS,
    Family,
    Geometry,
    Placeholder,
    TextConfig,
    require_visible,
    resolve_options,
)
from mmstitch.models.families.size_forms import ExactSize
from mmstitch.types.layout import Grid, Layout, Part, Rows, Size, Text, Token

_START = Token("<start_of_image>")
_END = Token("<end_of_image>")
_BREAK = Text("\n\n")
# The model was trained with these words around the views of a cropped image.
_BEFORE_WHOLE = Text("Here is the original image ")
_BEFORE_CROPS = Text(" and here are some crops to help you see better")


@dataclass(frozen=True)
class Gemma3Geometry(Geometry):
    """Square views of a fixed size, each with the same number of rows."""

    facts = Facts(
        always=(
            "do_pan_and_scan",
            "pan_and_scan_min_crop_size",
            "pan_and_scan_max_num_crops",
            "pan_and_scan_min_ratio_to_activate",
            "tile",
            "patch",
            "merge",
        )
    )

    do_pan_and_scan: bool
    pan_and_scan_min_crop_size: int
    pan_and_scan_max_num_crops: int
    pan_and_scan_min_ratio_to_activate: float
    tile: int  # a view's side, in pixels
    patch: int  # a patch's side, in pixels
    merge: int  # a cell is this many patches a side

    def _crop_count(self, size: Size) -> int:
        """How many crops pan and scan takes."""
        long, short = max(size), min(size)
        min_crop = self.pan_and_scan_min_crop_size
        if not self.do_pan_and_scan or long / short < self.pan_and_scan_min_ratio_to_activate:
            return 0
        count = max(2, min(math.floor(long / short + 0.5), long // min_crop))
        count = min(count, self.pan_and_scan_max_num_crops)
        step = math.ceil(long / count)
        if min(step, short) < min_crop:
            return 0
        require_visible(size, Size(long - step * (count - 1), short))
        return count

    def layout(self, size: Size) -> Layout:
        side = self.tile // self.patch  # in patches
        rows = Rows((side // self.merge) ** 2, bidirectional=True)
        view: tuple[Part, ...] = (_BREAK, _START, rows, _END, _BREAK)
        parts = view
        crop_grid = Grid(0, 0)
        crop_count = self._crop_count(size)
        if crop_count:
            crop_views = (Text(" "), *view) * crop_count
            parts = (_BEFORE_WHOLE, *view, _BEFORE_CROPS, *crop_views)
            crop_grid = Grid(1, crop_count) if size.width >= size.height else Grid(crop_count, 1)
        canvas = Size(self.tile, self.tile)
        pieces = 1 + crop_count
        return Layout(
            size=size,
            canvas=canvas,
            content=canvas,
            grids={"tiles": crop_grid},
            parts=parts,
            pieces=pieces,
            patches=pieces * side**2,
        )

    def worst_case(self) -> Size:
        if not self.do_pan_and_scan:
            return Size(self.tile, self.tile)
        ratio = max(self.pan_and_scan_max_num_crops, self.pan_and_scan_min_ratio_to_activate)
        side = self.pan_and_scan_min_crop_size
        return Size(side * math.ceil(ratio), side)


def crop_boxes(layout: Layout) -> list[tuple[int, int, int, int]]:
    """Pan and scan's crops, as (left, top, right, bottom).

    They are equal steps along the long side, except that the last may be shorter.
    """
    size = layout.size
    count = layout.grids["tiles"].area
    if not count:
        return []
    long, short = max(size), min(size)
    step = math.ceil(long / count)
    ends = [(step * index, min(long, step * (index + 1))) for index in range(count)]
    if size.width >= size.height:
        return [(start, 0, end, short) for start, end in ends]
    return [(0, start, short, end) for start, end in ends]


class _Gemma3ModelConfig(ConfigSection):
    image_token_id: int = Field(262144, validation_alias=IMAGE_TOKEN_KEYS)
    mm_tokens_per_image: PositiveInt = 256


class _Gemma3TextConfig(TextConfig):
    hidden_size: PositiveInt = 2304
    max_position_embeddings: PositiveInt = 131072


class _Gemma3PatchConfig(ConfigSection):
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 16


class _Gemma3ProcessorConfig(ConfigSection):
    do_resize: Literal[True] = True
    size: ExactSize = Size(224, 224)


class _Gemma3Options(DigestedConfig):
    facts = Facts(
        always=(
            "do_pan_and_scan",
            "pan_and_scan_min_crop_size",
            "pan_and_scan_max_num_crops",
            "pan_and_scan_min_ratio_to_activate",
        )
    )

    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: PositiveInt = 256
    pan_and_scan_max_num_crops: int = Field(4, gt=0, le=256)
    pan_and_scan_min_ratio_to_activate: float = Field(1.2, ge=1, le=256)


def load(checkpoint: Checkpoint, image_options: Mapping[str, str]) -> Family:
    config = checkpoint.parse(_Gemma3ModelConfig)
    vision = checkpoint.parse(_Gemma3PatchConfig, "vision_config")
    processor = checkpoint.parse_image_config(_Gemma3ProcessorConfig)
    tile = vision.image_size
    if processor.size != (tile, tile):
        raise SetupError(
            f"{checkpoint.image_config_source}: size is {processor.size}, "
            f"but config.json's vision_config has image_size {tile}"
        )
    side = tile // vision.patch_size
    cells = math.isqrt(config.mm_tokens_per_image)
    if cells**2 != config.mm_tokens_per_image or side % cells:
        raise SetupError(
            f"config.json: mm_tokens_per_image: {side}x{side} patches (image_size over patch_size) "
            f"do not pool evenly into {config.mm_tokens_per_image} rows"
        )
    saved = {name: value for name, value in checkpoint.image_config.items() if value is not None}
    options = resolve_options(_Gemma3Options, image_options, **saved)
    text = checkpoint.parse(_Gemma3TextConfig, "text_config")
    geometry = Gemma3Geometry(
        **options.model_dump(), tile=tile, patch=vision.patch_size, merge=side // cells
    )
    return Family(
        geometry=geometry,
        image_options=options,
        placeholder=Placeholder(
            config.image_token_id, ("<image_soft_token>",), marker=_START.spelling
        ),
        image_processors=("Gemma3",),
        embedding_width=text.hidden_size,
        context_length=text.max_position_embeddings,
        part_separator="",
        control_tokens=(_START.spelling, _END.spelling),
        named_tokens={"boi_token": _START.spelling, "eoi_token": _END.spelling},
    )
