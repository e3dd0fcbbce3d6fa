"""The video of Qwen3-VL and Qwen3.5: each pair stands as an image does, after its time in text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import PositiveInt

from mmstitch.models.checkpoint import Checkpoint, ConfigSection
from mmstitch.models.families.qwen2_vl import fit_cells
from mmstitch.models.families.video.base import VideoFamily
from mmstitch.models.families.video.qwen import (
    PAIR,
    VIDEO_TOKEN,
    QwenVideoConfig,
    QwenVideoGeometry,
    geometry_fields,
    require_shape,
)
from mmstitch.types.layout import Grid, Part, Rows, Size, Text, Token
from mmstitch.types.video import VideoInfo, VideoPlan

_PATCH = 16
_START = Token("<|vision_start|>")
_END = Token("<|vision_end|>")


@dataclass(frozen=True)
class Qwen3VideoGeometry(QwenVideoGeometry):
    """The budget of pixels is for all frames together, so a longer video gets smaller frames."""

    def _sample(self, video: VideoInfo) -> list[int]:
        total = video.frame_count
        wanted = max(int(total / video.fps * self.fps), self.min_frames)
        count = min(wanted, self.max_frames, total)
        return [round(index) for index in np.linspace(0, total - 1, count)]

    def _cells(self, size: Size, pairs: int) -> Grid:
        require_shape(size)
        if min(size) < self._cell:
            growth = self._cell / min(size)
            size = Size(int(size.width * growth), int(size.height * growth))
        return fit_cells(size, self._cell, self.min_pixels, self.max_pixels, frames=pairs * PAIR)

    def _parts(self, plan: VideoPlan, cells: Grid) -> Sequence[Part]:
        rows = Rows(cells.area, position_grid=cells)
        parts: list[Part] = []
        for first, second in plan.pieces:
            seconds = (plan.video.time_of(first) + plan.video.time_of(second)) / 2
            parts += [Text(f"<{seconds:.1f} seconds>"), _START, rows, _END]
        return parts


class _Edges(ConfigSection):
    """The processor's `size`. Unlike Qwen2-VL's, it takes a budget from no other keys."""

    shortest_edge: PositiveInt
    longest_edge: PositiveInt
    min_pixels: None = None
    max_pixels: None = None


class _Qwen3VideoConfig(QwenVideoConfig):
    patch_size: PositiveInt = _PATCH
    size: _Edges = _Edges(shortest_edge=128 * 32 * 32, longest_edge=768 * 32 * 32)


def load(checkpoint: Checkpoint, video_options: Mapping[str, str]) -> VideoFamily:
    processor = checkpoint.parse_video_config(_Qwen3VideoConfig)
    fields = geometry_fields(
        checkpoint,
        processor,
        video_options,
        default_patch=_PATCH,
        min_pixels=processor.size.shortest_edge,
        max_pixels=processor.size.longest_edge,
    )
    # Each pair has its own start and end, which replace those that the template writes.
    enclosed = f"{_START.spelling}{VIDEO_TOKEN}{_END.spelling}"
    return VideoFamily(
        Qwen3VideoGeometry(**fields), placeholders=(enclosed, VIDEO_TOKEN), row_token=VIDEO_TOKEN
    )
