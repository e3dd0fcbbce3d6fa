"""Qwen2.5-VL's video: Qwen2-VL's, with time positions that count seconds and not pairs."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from pydantic import PositiveFloat

from mmstitch.models.checkpoint import Checkpoint, ConfigSection
from mmstitch.models.families.video.base import VideoFamily
from mmstitch.models.families.video.qwen import VIDEO_TOKEN
from mmstitch.models.families.video.qwen2_vl import Qwen2VideoGeometry, read_fields
from mmstitch.types.video import VideoPlan


@dataclass(frozen=True)
class Qwen25VideoGeometry(Qwen2VideoGeometry):
    """Pairs that are further apart in the video are further apart on M-RoPE's time axis."""

    tokens_per_second: float  # time positions for a second of video

    def _position_times(self, plan: VideoPlan) -> tuple[int, ...]:
        interval = np.float32(self.tokens_per_second) * np.float32(plan.seconds_per_piece)
        times = np.arange(len(plan.pieces), dtype=np.float32) * interval
        return tuple(map(int, times))


class _Qwen25TimeConfig(ConfigSection):
    tokens_per_second: PositiveFloat = 4


def load(checkpoint: Checkpoint, video_options: Mapping[str, str]) -> VideoFamily:
    time = checkpoint.parse(_Qwen25TimeConfig, "vision_config")
    fields = read_fields(checkpoint, video_options)
    geometry = Qwen25VideoGeometry(**fields, tokens_per_second=time.tokens_per_second)
    return VideoFamily(geometry, placeholders=(VIDEO_TOKEN,), row_token=VIDEO_TOKEN)
