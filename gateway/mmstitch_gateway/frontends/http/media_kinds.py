"""What differs between loading an image from its URL and loading a video."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from mmstitch.errors import InvalidImageError, InvalidRequestError, InvalidVideoError
from mmstitch.media.intake import image_label, video_label
from mmstitch.settings import GatewaySettings
from mmstitch_gateway.core.request_files import RequestImage, RequestVideo


@dataclass(frozen=True)
class MediaKind:
    """Images or videos: their limits, and how an error speaks of one."""

    noun: str  # also in the names of its flags
    file_type: type[RequestImage] | type[RequestVideo]
    invalid: type[InvalidRequestError]
    label: Callable[[int], str]
    max_bytes: int
    download_seconds: float

    @classmethod
    def images(cls, settings: GatewaySettings) -> Self:
        return cls(
            noun="image",
            file_type=RequestImage,
            invalid=InvalidImageError,
            label=image_label,
            max_bytes=settings.limits.max_image_bytes,
            download_seconds=settings.downloads.image_download_timeout_seconds,
        )

    @classmethod
    def videos(cls, settings: GatewaySettings) -> Self:
        return cls(
            noun="video",
            file_type=RequestVideo,
            invalid=InvalidVideoError,
            label=video_label,
            max_bytes=settings.video_limits.max_video_bytes,
            download_seconds=settings.downloads.video_download_timeout_seconds,
        )

    @property
    def bytes_flag(self) -> str:
        return f"--max-{self.noun}-bytes"

    @property
    def timeout_flag(self) -> str:
        return f"--{self.noun}-download-timeout-seconds"
