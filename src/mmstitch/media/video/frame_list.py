"""Our own container for frames that a client has sampled itself. It makes them one video file.

The file is a header, and then a record for each frame. Numbers are little-endian.

    header  the 8 bytes "MMFRAME1"; the source's rate and its seconds, as float64;
            the source's frame count and the number of records, as uint32
    record  the frame's number in the source and its length, as uint32; then an image file

Nothing here reads an image: `mmstitch.media.workers.frame_list_reader` does.
"""

import io
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from mmstitch.errors import InvalidVideoError, LimitExceededError
from mmstitch.types.prompt import Video
from mmstitch.types.video import MAX_LISTED_FRAMES

_MAGIC = b"MMFRAME1"
_HEADER = struct.Struct("<8sddII")
_RECORD = struct.Struct("<II")
_MAX_NUMBER = 2**32 - 1
_DAMAGED = "the frame list is damaged or cut short"


class ListedFrame(NamedTuple):
    """One frame of a list."""

    number: int  # in the source
    file: memoryview


@dataclass(frozen=True)
class FrameList:
    """A list's frames, and what its client says of the video that they are from."""

    frames: Sequence[ListedFrame]
    fps: float
    duration: float
    source_frames: int


def video_from_frames(
    frames: Iterable[bytes | str | PathLike[str]],
    *,
    fps: float = 1,
    frames_indices: Sequence[int] | None = None,
    total_num_frames: int | None = None,
    duration: float | None = None,
) -> Video:
    """A video of frames that you have sampled. The model sees all of them.

    Each frame is an image file's bytes or path, and all have one size. The other arguments describe
    the video that they are from, under transformers' names: its rate, each frame's number in it,
    its frame count, and its seconds. By default, the frames are the whole of it.
    """
    _check_fps(fps)
    file = io.BytesIO()
    file.seek(_HEADER.size)
    count = 0
    for count, frame in enumerate(frames, start=1):
        _check_count(count)
        data = frame if isinstance(frame, bytes) else Path(frame).read_bytes()
        file.write(_RECORD.pack(_number_of(count - 1, frames_indices), len(data)))
        file.write(data)
    if frames_indices is not None and len(frames_indices) != count:
        raise InvalidVideoError(
            f"frames_indices has {len(frames_indices)} number(s) for {count} frame(s)"
        )
    total = count if total_num_frames is None else total_num_frames
    _check_number("total_num_frames", total)
    seconds = total / fps if duration is None else duration
    file.seek(0)
    file.write(_HEADER.pack(_MAGIC, fps, seconds, total, count))
    packed = file.getvalue()
    unpack(packed)  # for the checks that every reader will make
    return Video(packed)


def is_frame_list(file: bytes) -> bool:
    return file.startswith(_MAGIC)


def unpack(file: bytes) -> FrameList:
    """Raises InvalidVideoError unless the file is whole, and its description fits its frames."""
    try:
        _, fps, duration, total, count = _HEADER.unpack_from(file)
        _check_count(count)
        frames = list(_records(memoryview(file), count))
    except struct.error:
        raise InvalidVideoError(_DAMAGED) from None
    if not frames:
        raise InvalidVideoError("the frame list is empty")
    _check_fps(fps)
    if total < count:
        raise InvalidVideoError(f"total_num_frames is {total}, but the list has {count} frames")
    if not 0 < duration < math.inf:
        raise InvalidVideoError(f"duration must be a number above 0, not {duration}")
    _check_order(frames)
    return FrameList(frames, fps=fps, duration=duration, source_frames=total)


def frame_label(position: int) -> str:
    return f"frame {position + 1} of the list"


def _records(file: memoryview, count: int) -> Iterator[ListedFrame]:
    end = _HEADER.size
    for _ in range(count):
        number, length = _RECORD.unpack_from(file, end)
        start = end + _RECORD.size
        end = start + length
        yield ListedFrame(number, file[start:end])
    if end != len(file):
        raise InvalidVideoError(_DAMAGED)


def _number_of(position: int, frames_indices: Sequence[int] | None) -> int:
    """A frame's number in its source. Too few numbers are refused once all frames are counted."""
    if frames_indices is None or position >= len(frames_indices):
        return position
    _check_number("frames_indices", frames_indices[position])
    return frames_indices[position]


def _check_number(name: str, number: int) -> None:
    if not 0 <= number <= _MAX_NUMBER:
        raise InvalidVideoError(f"{name} must be from 0 to {_MAX_NUMBER}")


def _check_count(count: int) -> None:
    if count > MAX_LISTED_FRAMES:
        raise LimitExceededError(f"the list is over the limit of {MAX_LISTED_FRAMES} frames")


def _check_fps(fps: float) -> None:
    if not (0 < fps < math.inf and _MAX_NUMBER / fps < math.inf):
        raise InvalidVideoError(f"fps must be a number above 0, not {fps}")


def _check_order(frames: Sequence[ListedFrame]) -> None:
    """A sampler may take a frame twice. A number stands for one picture from here on."""
    for earlier, later in pairwise(frames):
        if later.number < earlier.number:
            raise InvalidVideoError(
                f"frames_indices must ascend, but {later.number} follows {earlier.number}"
            )
        # As bytes, which compare many times faster than views do.
        if later.number == earlier.number and bytes(later.file) != bytes(earlier.file):
            raise InvalidVideoError(f"frames_indices gives {later.number} to two different frames")
