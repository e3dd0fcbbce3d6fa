"""The interface of a family's video side: `load(checkpoint, video_options)` gives a VideoFamily.

A video's piece is a frame, or a pair of frames that the tower fuses. No tower here sees time, so a
piece's rows depend on its pixels alone.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import Field

from mmstitch.types.video import VideoInfo, VideoLayout, VideoPlan

MAX_FRAMES = 2**14  # that an option may ask for: making a plan takes time for each

SamplingRate = Annotated[float, Field(gt=0, le=1000)]  # frames a second


@dataclass(frozen=True)
class VideoGeometry(ABC):
    """A family's pure arithmetic from a video's length, rate and size to its plan and layout.

    Frames are sampled as vLLM samples them, and tokens and positions are transformers'.
    Floating-point steps keep their order and precision. Each video option is a field of the same
    name.
    """

    option_names: ClassVar[tuple[str, ...]]
    # The whole-number options that give fewer rows when they are lowered, the best to lower first.
    budget_options: ClassVar[tuple[str, ...]]
    # Where transformers' processor takes an option under another name: ours, by its path.
    option_aliases: ClassVar[Mapping[str, str]] = {}

    def option_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.option_names}

    def fact_values(self) -> dict[str, Any]:
        """What decides a video's rows beyond the image geometry. It goes into the fingerprint."""
        return self.option_values()

    def least(self, budget_option: str) -> int:
        """The lowest value that a budget option may have beside the other options."""
        return 1

    @abstractmethod
    def plan(self, video: VideoInfo) -> VideoPlan:
        """Which frames the model sees, and at what size.

        If the video has `listed_frames`, it takes exactly those, whatever the sampling options.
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
