"""What a request's body says of its images and videos, before any of them is loaded."""

from dataclasses import dataclass, field, replace
from typing import Self

from mmstitch.types.prompt import ImagePart, VideoPart
from mmstitch_gateway.frontends.http.bodies import SplitBody
from mmstitch_gateway.frontends.http.data_urls import DataUrl
from mmstitch_gateway.frontends.http.video_kwargs import VideoKwargs
from mmstitch_gateway.json_object import JsonObject


@dataclass(frozen=True)
class MediaSource:
    """Where one image part or video part has its file."""

    url: str | DataUrl  # empty for a part that has only its uuid
    uuid: str | None


@dataclass(frozen=True)
class MediaFields:
    """A request's media. The lists have an entry for each part."""

    images: list[MediaSource] = field(default_factory=list)
    videos: list[MediaSource] = field(default_factory=list)
    processor_kwargs: JsonObject | None = None  # `mm_processor_kwargs`
    video_kwargs: VideoKwargs = field(default_factory=VideoKwargs)  # `media_io_kwargs.video`

    def add_image(self, url: str, uuid: str | None) -> ImagePart:
        self.images.append(MediaSource(url, uuid))
        return ImagePart(len(self.images) - 1)

    def add_video(self, url: str, uuid: str | None) -> VideoPart:
        self.videos.append(MediaSource(url, uuid))
        return VideoPart(len(self.videos) - 1)

    @property
    def urls(self) -> list[str | DataUrl]:
        """The images', and then the videos'."""
        return [source.url for source in (*self.images, *self.videos)]

    def with_data_urls(self, body: SplitBody) -> Self:
        """A copy that has the body's data URLs in place of their placeholders."""

        def restored(source: MediaSource) -> MediaSource:
            assert isinstance(source.url, str)
            return replace(source, url=body.data_urls.get(source.url, source.url))

        images = list(map(restored, self.images))
        videos = list(map(restored, self.videos))
        return replace(self, images=images, videos=videos)
