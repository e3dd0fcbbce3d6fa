"""Gemma 4's video: each frame as a small image, after its time."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from pydantic import PositiveInt

from mmstitch.models.checkpoint import Checkpoint
from mmstitch.models.families import gemma4
from mmstitch.models.families.base import parse_options
from mmstitch.models.families.video.base import VideoFamily
from mmstitch.models.families.video.even_frames import (
    DEFAULT_FRAMES,
    EvenFramesGeometry,
    EvenFramesOptions,
)
from mmstitch.types.layout import Part, Text
from mmstitch.types.video import VideoInfo, VideoLayout, VideoPlan

_VIDEO_TOKEN = "<|video|>"


@dataclass(frozen=True)
class Gemma4VideoGeometry(EvenFramesGeometry):
    """Each frame is laid out as an image is, within the video's own budget of rows a frame."""

    option_names = ("max_frames", "fps", "max_soft_tokens")

    max_soft_tokens: int
    frame: gemma4.Gemma4Geometry

    def plan(self, video: VideoInfo) -> VideoPlan:
        frame = replace(self.frame, max_soft_tokens=self.max_soft_tokens).layout(video.size)
        frames = self.sample(video)
        return VideoPlan(video=video, frames=frames, frames_per_piece=1, canvas=frame.canvas)

    def layout(self, plan: VideoPlan) -> VideoLayout:
        frame = self.frame.layout_on(plan.video.size, plan.canvas)
        parts: list[Part] = []
        for time in plan.times:
            minutes, seconds = divmod(int(time), 60)
            parts += [Text(" "), Text(f"{minutes:02}:{seconds:02} "), *frame.parts]
        return VideoLayout(
            plan=plan,
            grids=frame.grids,
            parts=tuple(parts[1:]),
            patches=len(plan.frames) * frame.patches,
        )


class _Gemma4VideoConfig(gemma4.Gemma4ProcessorConfig):
    max_soft_tokens: gemma4.RowBudget = 70
    num_frames: PositiveInt | None = None


class _Gemma4VideoOptions(EvenFramesOptions):
    max_soft_tokens: gemma4.RowBudget


def load(checkpoint: Checkpoint, video_options: Mapping[str, str]) -> VideoFamily:
    processor = checkpoint.parse_video_config(_Gemma4VideoConfig)
    defaults = {
        "max_frames": processor.num_frames or DEFAULT_FRAMES,
        "max_soft_tokens": processor.max_soft_tokens,
    }
    options = parse_options(_Gemma4VideoOptions, video_options, defaults, "video option")
    source = checkpoint.video_config_source
    frame = gemma4.read_geometry(checkpoint, processor, source, options.max_soft_tokens)
    return VideoFamily(
        Gemma4VideoGeometry(**options.model_dump(), frame=frame),
        placeholders=(_VIDEO_TOKEN,),
        row_token=_VIDEO_TOKEN,
    )
