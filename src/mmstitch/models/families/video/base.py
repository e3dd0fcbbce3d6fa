"""The interface of a family's video side: `load(checkpoint, video_options)` gives a VideoFamily.

A video's piece is a frame, or a pair of frames that the tower fuses. No tower here sees time, so a
piece's rows depend on its pixels alone.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from mmstitch.types.video import VideoInfo, VideoLayout, VideoPlan

SamplingRate = Annotated[float, Field(gt=0, le=1000)]  # frames a second


@dataclass(frozen=True)
class VideoGeometry(ABC):
    """A family's pure arithmetic from a video's length, rate and size to its plan and layout.

    Frames are sampled as vLLM samples them, and tokens and positions are transformers'.
    Floating-point steps keep their order and precision. Each video option is a field of the same
    name.
    """

    @abstractmethod
    def plan(self, video: VideoInfo) -> VideoPlan:
        """Which frames the model sees, and at what size.

        Raises InvalidVideoError for a length or size that the model cannot process.
        """

    @abstractmethod
    def layout(self, plan: VideoPlan) -> VideoLayout:
        """What replaces the video's placeholder. It depends on no option, but through the plan."""


@dataclass(frozen=True)
class VideoFamily:
    """All that the services know of how a model takes video."""

    geometry: VideoGeometry
    placeholders: tuple[str, ...]  # the texts that may mark a video's place, longest first
    row_token: str  # the token at every position that takes a row
    # For a chat with a video, where the reference does not use the checkpoint's template.
    chat_template: str | None = None
