"""The first step of a request: its options are read, its files identified, its videos planned."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from mmstitch.errors import InvalidRequestError, LimitExceededError, UnknownImageError
from mmstitch.media.intake import (
    InspectedFile,
    InspectedImage,
    InspectedVideo,
    check_limit,
    check_request_pixels,
    prefix_errors,
    video_label,
)
from mmstitch.media.quarantine import Quarantine
from mmstitch.media.workers.video_jobs import has_pyav
from mmstitch.models.model import Model
from mmstitch.models.processor_kwargs import ProcessorKwargs
from mmstitch.models.variants import ImageOptions, piece_patches
from mmstitch.models.video_variants import VideoOptions, VideoVariant, VideoVariants
from mmstitch.runtime.inspector import Inspector
from mmstitch.runtime.video_inspector import VideoInspector
from mmstitch.runtime.video_planner import lay_out_video
from mmstitch.settings import GatewaySettings
from mmstitch.types.prompt import Video
from mmstitch.types.video import PlannedVideo, VideoInfo, VideoPlan
from mmstitch_gateway.core.context_length import check_rows
from mmstitch_gateway.core.fleet_cache import FleetCache
from mmstitch_gateway.core.identifying import ImageIdentifier, VideoIdentifier
from mmstitch_gateway.core.request_files import Download, RequestFile, RequestImage, RequestVideo

_OPTIONS_FIELD = "mm_processor_kwargs"  # where a request has its options


@dataclass(frozen=True)
class MediaOptions:
    """The options that one request's images and videos are encoded under."""

    images: ImageOptions  # those that differ from the fleet's
    videos: VideoVariant | None  # None if the model takes no video

    @property
    def video_values(self) -> VideoOptions:
        return self.videos.options if self.videos else {}


@dataclass(frozen=True)
class IdentifiedFiles:
    """A request's images and videos, each with its hash and size."""

    images: Sequence[InspectedImage] = ()
    videos: Sequence[InspectedVideo] = ()
    plans: Sequence[PlannedVideo] = ()  # one for each video
    downloads: Mapping[str, Download] = field(default_factory=dict)  # as `Identifier` has them

    @property
    def media(self) -> list[InspectedFile]:
        return [*self.images, *self.videos]


class Intake:
    """Holds a request's files to the limits. A video's plan is made here, once, for all peers."""

    def __init__(
        self,
        model: Model,
        settings: GatewaySettings,
        quarantine: Quarantine,
        context_length: Callable[[], int],
    ) -> None:
        """`context_length` gives the backend's, which is known only once that has answered."""
        self._settings = settings
        self._context_length = context_length
        self._variants = model.variants
        self._video_variants = VideoVariants(model.checkpoint, settings.video.video_options)
        self.inspector = Inspector(settings.limits, quarantine)
        self._video_inspector = VideoInspector(settings.limits, settings.video_limits, quarantine)
        fleet_videos = self._video_variants.of({}) if self._video_variants.takes_video else None
        self.fleet_options = MediaOptions({}, fleet_videos)
        self.video_option_names = self._video_variants.option_paths
        self.takes_video = self._video_variants.takes_video and has_pyav()

    def options(
        self,
        kwargs: ProcessorKwargs | None,
        files: Sequence[RequestFile],
        field_name: str = _OPTIONS_FIELD,
    ) -> MediaOptions:
        """A request's options. Each is honoured, refused by name, or for a medium that it lacks."""
        has_videos = any(isinstance(file, RequestVideo) for file in files)
        has_images = any(isinstance(file, RequestImage) for file in files)
        if has_videos:
            self._video_variants.of({})  # raises if the model takes none
        if not kwargs:
            return self.fleet_options
        images = self.fleet_options.images
        videos = self.fleet_options.videos
        try:
            if not self._settings.access.allow_request_image_options:
                raise InvalidRequestError("it needs the gateway's --allow-request-image-options")
            if has_videos:
                videos = self._video_variants.of_processor_kwargs(kwargs)
            if has_images or not has_videos:
                variant = self._variants.of_processor_kwargs(kwargs, self.video_option_names)
                images = variant.overrides
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{field_name}: {error}", field_name) from None
        return MediaOptions(images, videos)

    async def identify(
        self, files: Sequence[RequestFile], options: MediaOptions, cache: FleetCache
    ) -> IdentifiedFiles:
        """Raises UnknownImageError for those that have no bytes, and that the cache lacks."""
        limits = self._settings.limits
        sent_images = [file for file in files if isinstance(file, RequestImage)]
        sent_videos = [file for file in files if isinstance(file, RequestVideo)]
        if sent_videos:
            limit = limits.max_request_images
            check_limit(len(files), "images and videos", limit, "--max-request-images")
        for_images = ImageIdentifier(self.inspector, cache)
        for_videos = VideoIdentifier(self._video_inspector, cache)
        images = await for_images.identify(sent_images)
        videos = await for_videos.identify(sent_videos) if sent_videos else []
        if unknown := for_images.unknown | for_videos.unknown:
            raise UnknownImageError(unknown, unknown.values())
        check_request_pixels(images, limits)

        image_hashes = {image.sha256 for image in images}
        plans = []
        for index, video in enumerate(videos):
            with prefix_errors(video_label(index)):
                if video.sha256 in image_hashes:
                    raise InvalidRequestError("the request has the same file as an image")
                assert video.info is not None
                plans.append(PlannedVideo(video.sha256, await self._plan(video.info, options)))
        return IdentifiedFiles(images, videos, plans, for_images.downloads | for_videos.downloads)

    async def inspect_video(
        self, video: Video, namespace: str
    ) -> tuple[InspectedVideo, VideoPlan | None]:
        """A video outside any prompt, and its plan under the fleet's options if it has bytes."""
        variant = self._video_variants.of({})  # raises if the model takes none
        found = await self._video_inspector.inspect(video, namespace)
        if found.info is None:
            return found, None
        plan = await self._plan(found.info, self.fleet_options)
        await asyncio.to_thread(check_rows, found.info, self._context_length(), variant)
        return found, plan

    async def _plan(self, video: VideoInfo, options: MediaOptions) -> VideoPlan:
        return await asyncio.to_thread(self._plan_within_limits, video, options)

    def _plan_within_limits(self, video: VideoInfo, options: MediaOptions) -> VideoPlan:
        fleet = self.fleet_options.videos
        assert options.videos is not None
        assert fleet is not None
        limits = self._settings.video_limits
        layout = lay_out_video(video, options.videos, limits, self._context_length())
        if options.videos != fleet:
            # As for images, a request cannot ask for a larger piece than the fleet was sized for.
            for_images = piece_patches(self._variants.fleet.fleet_worst_case)
            limit = max(for_images, piece_patches(fleet.layout(video)))
            if piece_patches(layout) > limit:
                raise LimitExceededError(
                    f"with the request's options it has {piece_patches(layout)} patches in one "
                    f"piece, over the limit of {limit}; --video-options can raise that"
                )
        return layout.plan
