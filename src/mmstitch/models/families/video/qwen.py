"""What Qwen's families share for video: frames are fused in pairs, and cut into cells."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pydantic import Field, PositiveInt

from mmstitch.errors import InvalidVideoError, SetupError
from mmstitch.models.checkpoint import Checkpoint, ConfigSection
from mmstitch.models.families.base import parse_options
from mmstitch.models.families.qwen2_vl import MAX_RATIO, PixelBudgetOptions, read_patch_config
from mmstitch.models.families.video.base import MAX_FRAMES, SamplingRate, VideoGeometry
from mmstitch.types.layout import Grid, Part, Size
from mmstitch.types.video import VideoInfo, VideoLayout, VideoPlan

PAIR = 2  # frames in a piece
VIDEO_TOKEN = "<|video_pad|>"


class QwenVideoConfig(ConfigSection):
    """The video processor's settings that mean the same in each generation."""

    do_resize: Literal[True] = True
    cap_pixels_per_frame: Literal[False] | None = None
    temporal_patch_size: Literal[2] = 2
    patch_size: PositiveInt
    merge_size: PositiveInt = 2
    fps: SamplingRate | None = None
    min_frames: PositiveInt = 4
    max_frames: PositiveInt = 768


class _QwenVideoOptions(PixelBudgetOptions):
    fps: SamplingRate
    min_frames: int = Field(ge=PAIR, le=MAX_FRAMES)
    max_frames: int = Field(ge=PAIR, le=MAX_FRAMES)


@dataclass(frozen=True)
class QwenVideoGeometry(VideoGeometry):
    """Frames at a steady rate, all resized to one grid of cells."""

    option_names = ("fps", "min_frames", "max_frames", "min_pixels", "max_pixels")
    budget_options = ("max_pixels", "max_frames")
    option_aliases: ClassVar[Mapping[str, str]] = {
        "size.shortest_edge": "min_pixels",
        "size.longest_edge": "max_pixels",
    }

    fps: float
    min_frames: int
    max_frames: int
    min_pixels: int
    max_pixels: int
    patch: int  # a patch's side, in pixels
    merge: int  # a cell is this many patches a side

    @property
    def _cell(self) -> int:
        """A cell's side, in pixels."""
        return self.patch * self.merge

    @abstractmethod
    def _sample(self, video: VideoInfo) -> list[int]:
        """The indices of the frames to show."""

    @abstractmethod
    def _cells(self, size: Size, pairs: int) -> Grid:
        """The grid that each of so many pairs is resized to."""

    @abstractmethod
    def _parts(self, plan: VideoPlan, cells: Grid) -> Sequence[Part]: ...

    def least(self, budget_option: str) -> int:
        return self.min_pixels if budget_option == "max_pixels" else PAIR

    def plan(self, video: VideoInfo) -> VideoPlan:
        if (len(video.listed_frames) or video.frame_count) < PAIR:
            raise InvalidVideoError("it has one frame, and this model needs two; send an image")
        frames = video.listed_frames or self._sample(video)
        cells = self._cells(video.size, pairs=math.ceil(len(frames) / PAIR))
        return VideoPlan(
            video=video,
            frames=tuple(frames),
            frames_per_piece=PAIR,
            canvas=Size(cells.columns * self._cell, cells.rows * self._cell),
        )

    def layout(self, plan: VideoPlan) -> VideoLayout:
        cells = Grid(plan.canvas.height // self._cell, plan.canvas.width // self._cell)
        patches = Grid(cells.rows * self.merge, cells.columns * self.merge)
        return VideoLayout(
            plan=plan,
            grids={"cells": cells, "patches": patches},
            parts=tuple(self._parts(plan, cells)),
            patches=len(plan.pieces) * patches.area,
        )


def require_shape(size: Size) -> None:
    if max(size) / min(size) > MAX_RATIO:
        raise InvalidVideoError(
            f"{size} is too thin for this model: one side is over {MAX_RATIO} times the other"
        )


def geometry_fields(
    checkpoint: Checkpoint,
    processor: QwenVideoConfig,
    video_options: Mapping[str, str],
    default_patch: int,
    min_pixels: int,
    max_pixels: int,
) -> dict[str, Any]:
    """A QwenVideoGeometry's fields: the user's options, or else the checkpoint's values."""
    vision = read_patch_config(checkpoint, default_patch)
    patch, merge = vision.patch_size, vision.spatial_merge_size
    if (processor.patch_size, processor.merge_size) != (patch, merge):
        raise SetupError(
            f"{checkpoint.video_config_source}: patch_size and merge_size are "
            f"{processor.patch_size} and {processor.merge_size}, but config.json's "
            f"vision_config has patch_size {patch} and spatial_merge_size {merge}"
        )
    defaults = {
        "fps": processor.fps or 2,  # vLLM's; without one, transformers would take every frame
        "min_frames": processor.min_frames,
        "max_frames": processor.max_frames,
        "min_pixels": min_pixels,
        "max_pixels": max_pixels,
    }
    options = parse_options(_QwenVideoOptions, video_options, defaults, "video option")
    return options.model_dump() | {"patch": patch, "merge": merge}
