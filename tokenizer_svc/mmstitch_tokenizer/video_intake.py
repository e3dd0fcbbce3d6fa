"""The plans of a request's videos: a gateway's, checked, or our own for a caller's files."""

import asyncio
from collections.abc import Sequence

from mmstitch.errors import InvalidRequestError
from mmstitch.media.intake import InspectedVideo, prefix_errors, video_label
from mmstitch.media.quarantine import Quarantine
from mmstitch.models.model import Model
from mmstitch.models.video_variants import VideoOptions, VideoVariant, VideoVariants
from mmstitch.runtime.video_inspector import VideoInspector
from mmstitch.runtime.video_planner import check_plan, check_scan, lay_out_video
from mmstitch.settings import TokenizerSettings
from mmstitch.types.prompt import Video
from mmstitch.types.video import PlannedVideo, VideoPlan


class VideoIntake:
    """Gives each video of a request its plan. Only a video that comes as a file needs PyAV."""

    def __init__(self, model: Model, settings: TokenizerSettings) -> None:
        self._variants = VideoVariants(model.checkpoint, settings.video.video_options)
        self._limits = settings.video_limits
        self._inspector = VideoInspector(settings.limits, settings.video_limits, Quarantine())

    async def plan(
        self,
        videos: Sequence[Video],
        plans: Sequence[VideoPlan | None],
        options: VideoOptions,
        namespace: str,
    ) -> list[PlannedVideo]:
        """`plans` has the caller's plan for each video, where it sent one."""
        if not videos:
            return []
        variant = self._variants.of(options)
        inspected = await self._inspector.inspect_all(videos, namespace)
        planned = []
        for index, (video, given) in enumerate(zip(inspected, plans, strict=True)):
            with prefix_errors(video_label(index)):
                plan = await asyncio.to_thread(self._plan, video, given, variant)
            planned.append(PlannedVideo(video.sha256, plan))
        return planned

    def _plan(
        self, video: InspectedVideo, given: VideoPlan | None, variant: VideoVariant
    ) -> VideoPlan:
        if video.info:
            check_scan(given, video.info)
        if given:
            check_plan(given, variant, self._limits)
            return given
        if video.info is None:
            raise InvalidRequestError("the tokenizer needs its bytes or its plan")
        return lay_out_video(video.info, variant, self._limits).plan
