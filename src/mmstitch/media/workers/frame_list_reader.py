"""What a frame list's worker does with a job. It reads each frame as an image, without FFmpeg."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from mmstitch.errors import InvalidImageError, InvalidVideoError
from mmstitch.media.image.decode import decode_into, upright
from mmstitch.media.image.header import Header
from mmstitch.media.image.pixels import decoded_bytes, to_rgb
from mmstitch.media.video.frame_list import FrameList, frame_label, unpack
from mmstitch.media.video.frames import as_stored, frame_bytes
from mmstitch.media.workers.channel import Channel
from mmstitch.media.workers.image_reader import read_header
from mmstitch.media.workers.protocol import FrameListJob, Result
from mmstitch.media.workers.rlimits import memory_limit
from mmstitch.types.layout import Size
from mmstitch.types.video import VideoInfo

JOB = FrameListJob


def run(job: FrameListJob, file: bytes, channel: Channel) -> Result:
    listed = unpack(file)
    if job.video is None:
        return Result(video=_scan(listed, job.memory_bytes))
    decoded = np.empty(decoded_bytes(job.video.size), np.uint8).data
    positions = {frame.number: position for position, frame in enumerate(listed.frames)}
    for number in dict.fromkeys(job.frames):
        image = bytes(listed.frames[positions[number]].file)
        with _naming_frame(positions[number]):
            header = read_header(image, job.memory_bytes)
            _require_size(header, job.video.size)
            with memory_limit(job.memory_bytes):
                decode_into(decoded, image, header)
        pixels = to_rgb(upright(decoded, header))
        as_stored(channel.pixels(frame_bytes(job.video)), job.video)[:] = pixels
        channel.send(Result(frame=number))
    return Result()


def _scan(listed: FrameList, memory_bytes: int) -> VideoInfo:
    size = None
    for position, frame in enumerate(listed.frames):
        with _naming_frame(position):
            header = read_header(bytes(frame.file), memory_bytes)
            size = size or header.size
            _require_size(header, size)
    assert size is not None
    return VideoInfo(
        frame_count=listed.source_frames,
        fps=listed.fps,
        duration=listed.duration,
        size=size,
        listed_frames=tuple(frame.number for frame in listed.frames),
    )


def _require_size(header: Header, size: Size) -> None:
    if header.size != size:
        raise InvalidImageError(f"it is {header.size}, not {size}; all frames must have one size")


@contextmanager
def _naming_frame(position: int) -> Iterator[None]:
    try:
        yield
    except InvalidImageError as error:
        raise InvalidVideoError(f"{frame_label(position)}: {error}") from None
