"""A decoded frame's pixels. Services use this module too, so it does not import PyAV."""

import numpy as np
import numpy.typing as npt

from mmstitch.types.layout import Size
from mmstitch.types.video import VideoInfo

# (height, width, 3): red, green and blue. It may be a rotated view.
Frame = npt.NDArray[np.uint8]

MAX_FRAME_PIXELS = 8192 * 4352  # the most that the highest level of H.264, HEVC or AV1 allows
_CHANNELS = 3


def frame_bytes(video: VideoInfo) -> int:
    return video.size.pixels * _CHANNELS


def rotated(size: Size, rotation: int) -> Size:
    """A stored size as it is displayed, or a displayed one as it is stored."""
    return Size(size.height, size.width) if rotation % 180 else size


def as_stored(buffer: memoryview, video: VideoInfo) -> Frame:
    """A view of a buffer of `frame_bytes`, in the shape that the decoder gives."""
    width, height = rotated(video.size, video.rotation)
    return np.frombuffer(buffer, np.uint8).reshape(height, width, _CHANNELS)


def upright(stored: Frame, video: VideoInfo) -> Frame:
    """A view of a stored frame, as it is displayed."""
    return np.rot90(stored, video.rotation // 90)
