"""LLaVA 1.5's geometry: one square tile, whatever the image's shape."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import AliasChoices, Field, PositiveInt, field_validator

from mmstitch.errors import InvalidImageError, SetupError
from mmstitch.models.checkpoint import Checkpoint, ConfigSection
from mmstitch.models.facts import DigestedConfig, Facts
from mmstitch.models.families.base import (
    IMAGE_TOKEN_KEYS,
    Family,
    Geometry,
    Placeholder,
    read_text_config,
    resolve_options,
)
from mmstitch.types.layout import Layout, Rows, Size

# How an image becomes square: its middle is cut out, it is padded, or it is stretched.
Squaring = Literal["crop", "pad", "stretch"]

# Padding a thin image, or resizing it by its short side, can make gigabytes of a small file.
# So that step may make this many pixels, or twice the image's own.
_MAX_WORKING_PIXELS = 2**25


@dataclass(frozen=True)
class LlavaGeometry(Geometry):
    """One tile, cut from the middle of the resized image. Each patch gives a row."""

    facts = Facts(always=("squaring", "short_side", "tile", "side"))

    squaring: Squaring
    short_side: int  # of the resized image, in pixels
    tile: int  # the tile's side, in pixels
    side: int  # patches along the tile's side

    def layout(self, size: Size) -> Layout:
        resized = self._resized(size)
        working_pixels = max(size) ** 2 if self.squaring == "pad" else resized.pixels
        if working_pixels > max(_MAX_WORKING_PIXELS, 2 * size.pixels):
            raise InvalidImageError(
                f"{size} is too thin for this model: making it square takes {working_pixels} pixels"
            )
        tile = Size(self.tile, self.tile)
        return Layout(
            size=size,
            canvas=tile,
            content=tile,
            grids={},
            parts=(Rows(self.side**2),),
            pieces=1,
            patches=self.side**2,
            first_resize=resized,
        )

    def worst_case(self) -> Size:
        return Size(self.tile, self.tile)

    def _resized(self, size: Size) -> Size:
        short = self.short_side
        if self.squaring != "crop":
            return Size(short, short)
        long = int(short * max(size) / min(size))
        return Size(short, long) if size.width <= size.height else Size(long, short)


class _LlavaModelConfig(ConfigSection):
    image_token_id: int = Field(32000, validation_alias=IMAGE_TOKEN_KEYS)


class _LlavaPatchConfig(ConfigSection):
    image_size: PositiveInt
    patch_size: PositiveInt


class _Sides(ConfigSection):
    """A preprocessor's size. We read only a short side, or a square."""

    shortest_edge: PositiveInt | None = None
    height: PositiveInt | None = None
    width: PositiveInt | None = None
    longest_edge: None = None
    max_height: None = None
    max_width: None = None


class LlavaProcessorConfig(ConfigSection):
    """The keys of the three image processors that checkpoints of this family name."""

    kind: Literal["CLIP", "Llava", "Siglip"] = Field(
        "Llava", validation_alias=AliasChoices("image_processor_type", "feature_extractor_type")
    )
    do_resize: Literal[True] = True
    size: PositiveInt | _Sides = 224
    default_to_square: bool | None = None  # whether a number for `size` is a square's side
    do_center_crop: bool | None = None
    crop_size: PositiveInt | _Sides = 224
    do_pad: bool | None = None
    pad_size: None = None
    use_square_size: Literal[False] = False

    @field_validator("kind", mode="before")
    @classmethod
    def _without_suffix(cls, name: Any) -> str:
        """CLIPImageProcessorFast and CLIPFeatureExtractor are both CLIP."""
        return str(name).partition("ImageProcessor")[0].removesuffix("FeatureExtractor")


def load(checkpoint: Checkpoint, image_options: Mapping[str, str]) -> Family:
    config = checkpoint.parse(_LlavaModelConfig)
    vision = checkpoint.parse_with_defaults(_LlavaPatchConfig, "vision_config", "clip_vision_model")
    processor = checkpoint.parse_image_config(LlavaProcessorConfig)
    tile = vision.image_size
    try:
        squaring, short_side = _read_resize(processor)
        _require_tile(processor, squaring, short_side, tile)
    except SetupError as error:
        raise SetupError(f"{checkpoint.image_config_source}: {error}") from None
    text = read_text_config(checkpoint)
    geometry = LlavaGeometry(
        squaring=squaring, short_side=short_side, tile=tile, side=tile // vision.patch_size
    )
    return Family(
        geometry=geometry,
        image_options=resolve_options(DigestedConfig, image_options),  # it has none
        placeholder=Placeholder(config.image_token_id, ("<image>",)),
        embedding_width=text.hidden_size,
        context_length=text.max_position_embeddings,
    )


def _read_resize(processor: LlavaProcessorConfig) -> tuple[Squaring, int]:
    """How the image becomes square, and its short side after the resize."""
    size = processor.size
    squaring: Squaring
    if isinstance(size, int):
        squaring = "stretch" if processor.default_to_square else "crop"
        short_side = size
    elif size.shortest_edge:
        squaring = "crop"
        short_side = size.shortest_edge
    else:
        squaring = "stretch"
        short_side = _square_side(size, "size")
    # The other processors pad only to the largest image of a batch, which changes nothing here.
    if processor.do_pad and processor.kind == "Llava":
        squaring = "pad"
    return squaring, short_side


def _require_tile(
    processor: LlavaProcessorConfig, squaring: Squaring, short_side: int, tile: int
) -> None:
    """Raise SetupError unless the preprocessor turns every image into the tower's tile."""
    crops = processor.do_center_crop
    if crops is None:
        crops = processor.kind != "Siglip"
    if squaring == "crop" and not crops:
        raise SetupError("its size keeps an image's shape, so it needs do_center_crop")
    side = _square_side(processor.crop_size, "crop_size") if crops else short_side
    if side != tile:
        key = "crop_size" if crops else "size"
        raise SetupError(
            f"{key} gives {side}x{side}, but config.json's vision_config has image_size {tile}"
        )
    if short_side < side:
        raise SetupError(f"its size {short_side} is under its crop_size {side}")


def _square_side(size: int | _Sides, key: str) -> int:
    if isinstance(size, int):
        return size
    if not size.height or size.height != size.width:
        raise SetupError(f"{key} is not a square")
    return size.height
