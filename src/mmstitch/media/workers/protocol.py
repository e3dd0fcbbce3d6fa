"""What a service and its media worker say to each other, as lines of JSON on a socket.

The service sends a `Job`, and then the file. The worker answers STARTED, and later a `Result`.

A video's frames pass through the pixel buffer one by one, before that result. The worker announces
each with a `Result` that has a `frame`, and the service answers RELEASED when it has read it.
"""

from typing import ClassVar, Literal

from pydantic import BaseModel

from mmstitch.media.image.header import Header
from mmstitch.types.video import VideoInfo

STARTED = b"\n"  # the worker has the file, so a crash from here on is the file's doing
RELEASED = b"\n"  # the worker may write to the pixel buffer again

# A worker reads only one of these, so that only a video worker loads FFmpeg.
Medium = Literal["image", "video", "frame_list"]


class Job(BaseModel):
    """One file to read, and what that may cost."""

    medium: ClassVar[Medium]

    file_bytes: int
    cpu_seconds: float
    memory_bytes: int  # beyond what the worker holds when it starts on the file


class ImageJob(Job):
    """Without a header, the job is to read it. With one, it is to decode into the pixel buffer."""

    medium = "image"

    header: Header | None = None


class VideoJob(Job):
    """Without `video`, the job is to scan the file. With it, it is to decode `frames`."""

    medium: ClassVar[Medium] = "video"

    video: VideoInfo | None = None
    frames: tuple[int, ...] = ()


class FrameListJob(VideoJob):
    """The same, for a frame list."""

    medium = "frame_list"


class Result(BaseModel):
    """How a job ended, if the worker survived it. With a `frame`, the job goes on."""

    header: Header | None = None
    video: VideoInfo | None = None
    frame: int | None = None  # the index of the frame that is now in the pixel buffer
    problem: str | None = None  # what is wrong with the file
    is_out_of_memory: bool = False
    is_last: bool = False  # the worker has grown, and is to be replaced


def to_line(message: Job | Result) -> bytes:
    return message.model_dump_json().encode() + b"\n"
