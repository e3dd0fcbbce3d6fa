"""vLLM's sampling for the families that have no rule of their own: frames at even steps."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from pydantic import Field

from mmstitch.models.checkpoint import ConfigSection
from mmstitch.models.families.video.base import MAX_FRAMES, VideoGeometry
from mmstitch.types.video import VideoInfo

DEFAULT_FRAMES = 32


class EvenFramesOptions(ConfigSection):
    """The two options of this sampling."""

    max_frames: int = Field(gt=0, le=MAX_FRAMES)
    fps: float = Field(-1.0, ge=-1, le=1000)


@dataclass(frozen=True)
class EvenFramesGeometry(VideoGeometry):
    """Frames from the first to the last, each a piece of its own."""

    budget_options = ("max_frames",)
    option_aliases: ClassVar[Mapping[str, str]] = {"num_frames": "max_frames"}

    max_frames: int
    fps: float  # the most frames for each second. As in vLLM, 0 or less sets no limit.

    def sample(self, video: VideoInfo) -> tuple[int, ...]:
        """The indices of the frames to show."""
        if video.listed_frames:
            return video.listed_frames
        count = min(self.max_frames, video.frame_count)
        if self.fps > 0:
            count = min(count, max(1, math.floor(video.duration * self.fps)))
        return tuple(int(index) for index in np.linspace(0, video.frame_count - 1, count))
