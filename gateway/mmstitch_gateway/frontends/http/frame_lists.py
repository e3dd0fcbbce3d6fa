"""vLLM's frame lists, `data:video/jpeg;base64,A,B,C`. Each becomes one video file."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from mmstitch.errors import InvalidRequestError, InvalidVideoError
from mmstitch.media.intake import check_limit, prefix_errors
from mmstitch.media.video.frame_list import frame_label, video_from_frames
from mmstitch.types.prompt import Video
from mmstitch_gateway.frontends.http.data_urls import DataUrl
from mmstitch_gateway.frontends.http.media_kinds import MediaKind
from mmstitch_gateway.frontends.http.video_kwargs import FIELD, NO_LIMIT, VideoKwargs

_START = re.compile(r"\s*data:\s*video\\?/jpeg\s*[;,]", re.IGNORECASE)  # JSON may escape a slash
_START_CHARACTERS = 128


def is_frame_list_url(url: str | DataUrl) -> bool:
    if isinstance(url, DataUrl):
        url = bytes(url.text[:_START_CHARACTERS]).decode("latin-1")
    return bool(_START.match(url[:_START_CHARACTERS]))


def pack_frame_list(
    url: DataUrl, kwargs: VideoKwargs, images: MediaKind, videos: MediaKind
) -> Video:
    """It blocks. Each frame is held to the limit on an image's bytes, and all to a video's."""
    return video_from_frames(
        _frames(url, kwargs, images, videos),
        **kwargs.given("fps", "frames_indices", "total_num_frames", "duration"),
    )


def _frames(
    url: DataUrl, kwargs: VideoKwargs, images: MediaKind, videos: MediaKind
) -> Iterator[bytes]:
    frames = url.decode_list(replace(images, invalid=InvalidVideoError))
    size = 0
    for position in count():
        with prefix_errors(frame_label(position)):
            frame = next(frames, None)
        if frame is None:
            _check_count(position, kwargs)
            return
        size += len(frame)
        check_limit(size, "bytes", videos.max_bytes, videos.bytes_flag)
        yield frame


def _check_count(frames: int, kwargs: VideoKwargs) -> None:
    """A list is never sampled, so it must already be within any bounds that its request sets."""
    for name, bound in kwargs.given("min_frames", "max_frames", "num_frames").items():
        is_met = frames >= bound if name == "min_frames" else frames <= bound or bound == NO_LIMIT
        if not is_met:
            raise InvalidRequestError(
                f"{FIELD}.{name} is {bound}, but the list has {frames} frames, and all are used"
            )
