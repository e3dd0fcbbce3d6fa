"""A request's video at the encoder: its options, its caller's plan and its file, each checked."""

import asyncio

from mmstitch.media.intake import InspectedVideo
from mmstitch.media.quarantine import Quarantine
from mmstitch.media.workers.video_jobs import has_pyav
from mmstitch.models.model import Model
from mmstitch.models.video_variants import VideoOptions, VideoVariant, VideoVariants
from mmstitch.runtime.video_inspector import VideoInspector, check_video_bytes
from mmstitch.runtime.video_planner import check_plan, check_scan, lay_out_video
from mmstitch.settings import EncoderSettings
from mmstitch.types.prompt import Video
from mmstitch.types.video import VideoPlan


class VideoIntake:
    """Holds each video to the limits and to its plan, before any of it is decoded."""

    def __init__(self, model: Model, settings: EncoderSettings, quarantine: Quarantine) -> None:
        self._variants = VideoVariants(model.checkpoint, settings.video.video_options)
        self._limits = settings.video_limits
        self._inspector = VideoInspector(settings.limits, settings.video_limits, quarantine)
        self.takes_video = self._variants.takes_video and has_pyav()

    async def variant(self, options: VideoOptions, plan: VideoPlan | None) -> VideoVariant:
        """The geometry under a request's options. Raises unless it gives the caller's plan."""
        variant = self._variants.of(options)
        if plan:
            await asyncio.to_thread(check_plan, plan, variant, self._limits)
        return variant

    def check_bytes(self, size: int) -> None:
        check_video_bytes(size, self._limits)

    async def inspect(
        self, video: Video, variant: VideoVariant, plan: VideoPlan | None, namespace: str
    ) -> InspectedVideo:
        """A file is scanned here too: its entry must never rest on what a caller says of it."""
        inspected = await self._inspector.inspect(video, namespace)
        if inspected.info:
            check_scan(plan, inspected.info)
            await asyncio.to_thread(lay_out_video, inspected.info, variant, self._limits)
        return inspected
