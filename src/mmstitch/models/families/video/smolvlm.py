"""SmolVLM2's video: a sentence about the clip, then each frame as one tile after its time."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from importlib.resources import files
from typing import Any, Literal, cast

import numpy as np
from pydantic import AliasChoices, AliasPath, Field, PositiveInt

from mmstitch.errors import InvalidVideoError, SetupError
from mmstitch.models.checkpoint import Checkpoint, ConfigSection
from mmstitch.models.families import idefics3
from mmstitch.models.families.base import parse_options
from mmstitch.models.families.video.base import SamplingRate, VideoFamily, VideoGeometry
from mmstitch.models.families.video.number_words import MAX_NUMBER, in_words
from mmstitch.types.layout import Part, Text
from mmstitch.types.video import VideoInfo, VideoLayout, VideoPlan

_MARGIN_SECONDS = 1  # are left out at each end of a long video


@dataclass(frozen=True)
class SmolVlmVideoGeometry(VideoGeometry):
    """Frames spread evenly over the video. Each is laid out as an image that is not split."""

    option_names = ("fps", "max_frames")
    budget_options = ("max_frames",)

    fps: float
    max_frames: int
    frame: idefics3.Idefics3Geometry

    def fact_values(self) -> dict[str, Any]:
        return super().fact_values() | {"longest_edge": self.frame.longest_edge}

    def plan(self, video: VideoInfo) -> VideoPlan:
        if len(video.listed_frames) > MAX_NUMBER:
            raise InvalidVideoError(
                f"the list has {len(video.listed_frames)} frames, and this model takes {MAX_NUMBER}"
            )
        frame = self.frame.layout(video.size)
        return VideoPlan(
            video=video,
            frames=video.listed_frames or self._sample(video),
            frames_per_piece=1,
            canvas=frame.canvas,
            first_resize=frame.first_resize,
        )

    def _sample(self, video: VideoInfo) -> tuple[int, ...]:
        count = max(1, min(round(self.fps * video.duration), self.max_frames))
        first, last = self._ends(video)
        return tuple(sorted({int(index) for index in np.linspace(first, last, count)}))

    def _ends(self, video: VideoInfo) -> tuple[int, int]:
        """The first and the last frame that may be sampled."""
        last = video.frame_count - 1
        # The reference multiplies by the rate here, where seconds would need a division.
        if video.duration - 2 * _MARGIN_SECONDS > self.max_frames * self.fps:
            margin = _MARGIN_SECONDS * video.fps
            inner_first = int(margin)
            inner_last = min(int(video.frame_count - margin), last)
            if inner_first < inner_last:
                return inner_first, inner_last
        return 0, last

    def layout(self, plan: VideoPlan) -> VideoLayout:
        frame = self.frame.layout(plan.video.size)
        count = in_words(len(plan.frames))
        duration = timedelta(seconds=int(plan.video.duration))
        parts: list[Part] = [
            Text(f"You are provided the following series of {count} frames "),
            Text(f"from a {duration} [H:MM:SS] video.\n"),
        ]
        for time in plan.times:
            minutes, seconds = divmod(int(time), 60)
            parts += [Text(f"\nFrame from {minutes:02}:{seconds:02}:"), *frame.parts]
        parts.append(Text("\n\n"))
        return VideoLayout(
            plan=plan,
            grids=frame.grids,
            parts=tuple(parts),
            patches=len(plan.frames) * frame.patches,
        )


class _SmolVlmVideoConfig(ConfigSection):
    """Released checkpoints keep these under `video_sampling`. Of two places, the first wins."""

    do_resize: Literal[True] = True
    fps: SamplingRate = Field(
        1, validation_alias=AliasChoices(AliasPath("video_sampling", "fps"), "fps")
    )
    max_frames: PositiveInt = Field(
        64, validation_alias=AliasChoices(AliasPath("video_sampling", "max_frames"), "num_frames")
    )
    longest_edge: int = Field(
        1456,
        gt=0,
        le=idefics3.LONGEST_EDGE_CAP,
        validation_alias=AliasChoices(
            AliasPath("size", "longest_edge"),
            AliasPath("video_sampling", "video_size", "longest_edge"),
        ),
    )
    tile: PositiveInt = Field(364, validation_alias=AliasPath("max_image_size", "longest_edge"))


class _SmolVlmVideoOptions(ConfigSection):
    fps: SamplingRate
    max_frames: int = Field(gt=0, le=MAX_NUMBER)


def load(checkpoint: Checkpoint, video_options: Mapping[str, str]) -> VideoFamily:
    processor = checkpoint.parse_video_config(_SmolVlmVideoConfig)
    image = cast(idefics3.Idefics3Geometry, idefics3.load(checkpoint, {}).geometry)
    if processor.tile != image.tile:
        raise SetupError(
            f"the video preprocessor makes frames of {processor.tile} pixels, "
            f"but the tower takes {image.tile}"
        )
    defaults = {"fps": processor.fps, "max_frames": processor.max_frames}
    options = parse_options(_SmolVlmVideoOptions, video_options, defaults, "video option")
    geometry = SmolVlmVideoGeometry(
        fps=options.fps,
        max_frames=options.max_frames,
        frame=replace(image, longest_edge=processor.longest_edge, do_image_splitting=False),
    )
    return VideoFamily(
        geometry,
        placeholders=("<video>",),  # plain text: the vocabulary has no such token
        row_token="<image>",
        # The released checkpoints' own template drops videos.
        chat_template=files(__package__).joinpath("smolvlm.jinja").read_text(encoding="utf-8"),
    )
