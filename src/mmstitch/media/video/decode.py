"""From a video's bytes to the frames that a model samples, one at a time.

Only the packets from a sampled frame's keyframe up to that frame reach the decoder. The others are
read and dropped. That costs milliseconds, and unlike the demuxer's own seek it is exact in every
file, with or without an index.
"""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

import av
from av.codec.context import ThreadType
from av.video.frame import PictureType
from av.video.reformatter import VideoReformatter

from mmstitch.errors import InvalidVideoError
from mmstitch.media.video.demuxer import Demuxer, Packet, open_video
from mmstitch.media.video.frames import Frame, rotated
from mmstitch.media.video.timeline import Timeline
from mmstitch.types.layout import Size
from mmstitch.types.video import VideoInfo

_DECODER_THREADS = 4  # each thread's stack and frames count against the limit on memory
# In HEVC, a higher temporal layer may refer to a frame that is marked as no reference.
_MARKS_UNREFERENCED_FRAMES = ("h264",)


def decode(file: bytes, video: VideoInfo, frames: Sequence[int]) -> Iterator[tuple[int, Frame]]:
    """Each of `frames` once, in ascending order: its index, and its pixels as they are stored.

    Raises InvalidVideoError if a frame is damaged, or if the file is not as `video` says.
    """
    with open_video(file) as demuxer:
        timeline = Timeline(demuxer.packets())
    if len(timeline) != video.frame_count:
        raise InvalidVideoError(f"it has {len(timeline)} frames, not {video.frame_count}")
    reformatter = VideoReformatter()
    for index, frame in _find_frames(file, timeline, sorted(set(frames))):
        size = rotated(Size(frame.width, frame.height), video.rotation)
        if size != video.size:
            raise InvalidVideoError(
                f"frame {index} is {size}, not {video.size}; all frames must have one size"
            )
        rgb = reformatter.reformat(frame, format="rgb24", threads=1)
        yield index, rgb.to_ndarray().astype("uint8", copy=False)


def _find_frames(
    file: bytes, timeline: Timeline, frames: Sequence[int]
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Decode as little as will do. The file is blamed only if it also fails from its start."""
    missing = deque(frames)
    timestamps = {timeline.timestamps[index] for index in frames}
    with suppress(InvalidVideoError), open_video(file) as demuxer:
        decoded = _decode_stretches(demuxer, timeline.stretches(frames), timestamps)
        yield from _pick(decoded, timeline, missing)
    if missing:
        with open_video(file) as demuxer:
            every = set(timeline.timestamps)
            decoded = _decode_packets(_threaded_decoder(demuxer), demuxer.packets(), every)
            yield from _pick(decoded, timeline, missing)
    if missing:
        raise InvalidVideoError(f"frame {missing[0]} cannot be decoded: the file is damaged")


def _pick(
    decoded: Iterator[av.VideoFrame], timeline: Timeline, missing: deque[int]
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Take frames off `missing` as they are decoded. It stops at one that is damaged or absent."""
    is_damaged = False  # damage spreads to the frames that follow, up to the next keyframe
    while missing and (frame := next(decoded, None)):
        is_damaged = frame.is_corrupt or (is_damaged and not frame.key_frame)
        wanted = timeline.timestamps[missing[0]]
        if frame.pts is None or frame.pts < wanted:
            continue
        if frame.pts > wanted or is_damaged:
            return
        yield missing.popleft(), frame


def _decode_stretches(
    demuxer: Demuxer, stretches: Sequence[range], timestamps: Collection[int]
) -> Iterator[av.VideoFrame]:
    """The frames with these timestamps, and those that they may refer to.

    It stops at a keyframe that is no whole picture. With intra refresh, the picture builds up over
    many frames, and the decoder does not flag those in between.
    """
    decoder = _threaded_decoder(demuxer)
    packets = demuxer.packets()
    position = 0
    for stretch in stretches:
        needed = islice(packets, stretch.start - position, stretch.stop - position)
        position = stretch.stop
        frames = _decode_packets(decoder, needed, timestamps)
        if stretch.start > 0:
            first = next(frames, None)
            if first is None or first.pict_type != PictureType.I:
                return
            yield first
        yield from frames


def _decode_packets(
    decoder: av.VideoCodecContext, packets: Iterable[Packet], timestamps: Collection[int]
) -> Iterator[av.VideoFrame]:
    """Frames in display order. Those without one of `timestamps` are skipped where that is safe."""
    can_skip = decoder.name in _MARKS_UNREFERENCED_FRAMES
    for packet in packets:
        decoder.skip_frame = "NONREF" if can_skip and packet.pts not in timestamps else "NONE"
        yield from decoder.decode(packet)
    yield from decoder.decode(None)  # those that it held back, to put them in order
    decoder.flush_buffers()


def _threaded_decoder(demuxer: Demuxer) -> av.VideoCodecContext:
    decoder = demuxer.decoder
    decoder.thread_type = ThreadType.FRAME
    decoder.thread_count = _DECODER_THREADS
    return decoder
