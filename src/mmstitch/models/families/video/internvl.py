"""InternVL's video: each frame as one tile, on a line of its own after its number."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, cast

from pydantic import PositiveInt

from mmstitch.models.checkpoint import Checkpoint, ConfigSection
from mmstitch.models.families import internvl
from mmstitch.models.families.base import parse_options
from mmstitch.models.families.video.base import VideoFamily
from mmstitch.models.families.video.even_frames import (
    DEFAULT_FRAMES,
    EvenFramesGeometry,
    EvenFramesOptions,
)
from mmstitch.types.layout import Part, Text
from mmstitch.types.video import VideoInfo, VideoLayout, VideoPlan


@dataclass(frozen=True)
class InternVlVideoGeometry(EvenFramesGeometry):
    """Each frame is laid out as an image that is not cut into tiles."""

    option_names = ("max_frames", "fps")

    frame: internvl.InternVlGeometry

    def plan(self, video: VideoInfo) -> VideoPlan:
        canvas = self.frame.layout(video.size).canvas
        return VideoPlan(video=video, frames=self.sample(video), frames_per_piece=1, canvas=canvas)

    def layout(self, plan: VideoPlan) -> VideoLayout:
        frame = self.frame.layout(plan.video.size)
        count = len(plan.frames)
        parts: list[Part] = []
        for number in range(1, count + 1):
            parts += [Text("\n"), Text(f"Frame{number}: "), *frame.parts]
        return VideoLayout(
            plan=plan, grids=frame.grids, parts=tuple(parts[1:]), patches=count * frame.patches
        )


class _InternVlVideoConfig(ConfigSection):
    """As in vLLM, its `size` is not read: frames take the size of the images' tiles."""

    do_resize: Literal[True] = True
    do_center_crop: Literal[False] | None = None
    num_frames: PositiveInt | None = None


def load(checkpoint: Checkpoint, video_options: Mapping[str, str]) -> VideoFamily:
    processor = checkpoint.parse_video_config(_InternVlVideoConfig)
    defaults = {"max_frames": processor.num_frames or DEFAULT_FRAMES}
    options = parse_options(EvenFramesOptions, video_options, defaults, "video option")
    one_tile = internvl.load(checkpoint, {"crop_to_patches": "false"}).geometry
    geometry = InternVlVideoGeometry(
        **options.model_dump(), frame=cast(internvl.InternVlGeometry, one_tile)
    )
    return VideoFamily(geometry, placeholders=("<video>",), row_token="<IMG_CONTEXT>")
