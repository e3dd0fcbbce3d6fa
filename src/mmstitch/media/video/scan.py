"""A video's frame count, rate, size and rotation, from its packets and one decoded frame.

Headers are not enough. WebM has no frame count, a fragmented MP4 counts only its first fragment,
and an edit list hides frames that are counted. Reading the packets costs about as much as a hash.

The duration and rate come from the timestamps too, as in torchcodec, which is transformers' reader.
They are rounded as it rounds them: samplers truncate, so 23.999999999999996 is not as good as 24.
"""

import av

from mmstitch.errors import InvalidVideoError
from mmstitch.media.video.demuxer import open_video
from mmstitch.media.video.frames import rotated
from mmstitch.media.video.timeline import Timeline
from mmstitch.types.layout import Size
from mmstitch.types.video import VideoInfo

_DECIMALS = 6
_TINY = 10**-_DECIMALS  # a shorter duration or a lower rate would be rounded to nothing


def scan(file: bytes) -> VideoInfo:
    """Raises InvalidVideoError for a file that is not a whole video of an allowed kind."""
    with open_video(file) as demuxer:
        timeline = Timeline(demuxer.packets())
        duration = demuxer.seconds(timeline.end) - demuxer.seconds(timeline.timestamps[0])
    if not _TINY <= duration <= len(timeline) / _TINY:
        raise InvalidVideoError(f"its timestamps give {len(timeline)} frame(s) {duration} seconds")
    frame = _first_keyframe(file)
    rotation = round(frame.rotation / 90) % 4 * 90
    return VideoInfo(
        frame_count=len(timeline),
        fps=round(len(timeline) / duration, _DECIMALS),
        duration=round(duration, _DECIMALS),
        size=rotated(Size(frame.width, frame.height), rotation),
        rotation=rotation,
    )


def _first_keyframe(file: bytes) -> av.VideoFrame:
    """Only a decoded frame tells the rotation, and the size for certain."""
    with open_video(file) as demuxer:
        packet = next(packet for packet in demuxer.packets() if packet.is_keyframe)
        # A copy of its data has no flags, so it is decoded even if an edit list hides it.
        frames = demuxer.decoder.decode(av.Packet(bytes(packet)))
        frames += demuxer.decoder.decode(None)
    if not frames:
        raise InvalidVideoError("its first frame cannot be decoded")
    return frames[0]
