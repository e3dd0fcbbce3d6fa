"""Qwen2-VL's video: each frame resized as an image is, and all pairs in one run of rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import PositiveInt

from mmstitch.models.checkpoint import Checkpoint
from mmstitch.models.families.qwen2_vl import PixelBudget, SavedBudget, fit_cells, saved_area
from mmstitch.models.families.video.base import VideoFamily
from mmstitch.models.families.video.qwen import (
    PAIR,
    VIDEO_TOKEN,
    QwenVideoConfig,
    QwenVideoGeometry,
    geometry_fields,
    require_shape,
)
from mmstitch.types.layout import Grid, Part, Rows, Size
from mmstitch.types.video import VideoInfo, VideoPlan

_PATCH = 14
_DEFAULT_BUDGET = PixelBudget(shortest_edge=128 * 28 * 28, longest_edge=768 * 28 * 28)


@dataclass(frozen=True)
class Qwen2VideoGeometry(QwenVideoGeometry):
    """The budget of pixels is for one frame, so rows grow with a video's length."""

    def _sample(self, video: VideoInfo) -> list[int]:
        total = video.frame_count
        wanted = max(total / video.fps * self.fps, self.min_frames)
        count = math.floor(min(wanted, self.max_frames, total) / PAIR) * PAIR
        step = total / count
        # For some lengths, rounding gives one frame more than `count`. vLLM takes the last for it.
        steps = np.arange(math.ceil(total / step))
        # Past some 10,000 frames, torch's own float32 steps can be one off from these.
        indices = (steps * step).astype(np.float32)
        return [min(int(index), total - 1) for index in indices]

    def _cells(self, size: Size, pairs: int) -> Grid:
        require_shape(size)
        return fit_cells(size, self._cell, self.min_pixels, self.max_pixels)

    def _parts(self, plan: VideoPlan, cells: Grid) -> Sequence[Part]:
        times = self._position_times(plan)
        return [Rows(len(times) * cells.area, position_grid=cells, position_times=times)]

    def _position_times(self, plan: VideoPlan) -> tuple[int, ...]:
        """Each pair's position on M-RoPE's time axis."""
        return tuple(range(len(plan.pieces)))


class _Qwen2VideoConfig(QwenVideoConfig, SavedBudget):
    patch_size: PositiveInt = _PATCH


def read_fields(checkpoint: Checkpoint, video_options: Mapping[str, str]) -> dict[str, Any]:
    """The geometry's fields, which Qwen2.5-VL reads in the same way."""
    processor = checkpoint.parse_video_config(_Qwen2VideoConfig)
    source = checkpoint.video_config_source
    return geometry_fields(
        checkpoint,
        processor,
        video_options,
        default_patch=_PATCH,
        min_pixels=saved_area(processor, _DEFAULT_BUDGET, "min_pixels", source),
        max_pixels=saved_area(processor, _DEFAULT_BUDGET, "max_pixels", source),
    )


def load(checkpoint: Checkpoint, video_options: Mapping[str, str]) -> VideoFamily:
    geometry = Qwen2VideoGeometry(**read_fields(checkpoint, video_options))
    return VideoFamily(geometry, placeholders=(VIDEO_TOKEN,), row_token=VIDEO_TOKEN)
