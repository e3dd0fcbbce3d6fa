"""Opens a video's bytes with FFmpeg, which is allowed only the formats and codecs that we list."""

import errno
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.codeccontext import VideoCodecContext
from av.video.stream import VideoStream

from mmstitch.errors import InvalidVideoError
from mmstitch.media.video.containers import container_of
from mmstitch.media.video.frames import MAX_FRAME_PIXELS
from mmstitch.types.layout import Size

Packet: TypeAlias = "av.Packet[VideoStream]"

# From the name of FFmpeg's decoder to the codec's.
_CODECS = {
    "h264": "H.264",
    "hevc": "HEVC",
    "vp8": "VP8",
    "vp9": "VP9",
    "libdav1d": "AV1",
    "mpeg4": "MPEG-4",
    "mjpeg": "Motion JPEG",
    "prores": "ProRes",
}
_CONTAINER_OPTIONS = {
    "protocol_whitelist": "none",  # so that no file or URL that a container names can be opened
    "codec_whitelist": ",".join(_CODECS),  # opening a file decodes a little of each stream
}
_DECODER_OPTIONS = {"max_pixels": str(MAX_FRAME_PIXELS)}
# By demuxer. FFmpeg decodes a frame as it opens a file, which takes longer than reading all the
# packets. An MP4 does without: its index has each packet's time and duration.
_PROBE_OPTIONS = {"mov": {"skip_frame": "all"}}


class Demuxer:
    """The first video stream of an open file: its packets, and a decoder for them."""

    def __init__(self, container: InputContainer) -> None:
        self._container = container
        self._stream = _first_video_stream(container)
        _check_codec(self._stream)
        self.decoder: VideoCodecContext = self._stream.codec_context
        self.decoder.options = dict(_DECODER_OPTIONS)

    def seconds(self, timestamp: int) -> float:
        unit = self._stream.time_base
        assert unit is not None
        return timestamp * unit.numerator / unit.denominator

    def packets(self) -> Iterator[Packet]:
        """The stream's packets that hold data, in decoding order. They can be read once."""
        return (packet for packet in self._container.demux(self._stream) if packet.size)


@contextmanager
def open_video(file: bytes) -> Iterator[Demuxer]:
    """Open a file of an allowed format. FFmpeg's errors within the block become ours."""
    container = container_of(file)
    if container.is_truncated(file):
        raise InvalidVideoError(f"the {container.name} file is cut short")
    try:
        with av.open(
            io.BytesIO(file),
            mode="r",
            format=container.demuxer,
            options=_DECODER_OPTIONS | _PROBE_OPTIONS.get(container.demuxer, {}),
            container_options=dict(_CONTAINER_OPTIONS),
            metadata_errors="ignore",  # old cameras write titles that are not UTF-8
        ) as opened:
            yield Demuxer(opened)
    except av.FFmpegError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError from error
        raise InvalidVideoError(f"the {container.name} file is damaged or cut short") from error


def _first_video_stream(container: InputContainer) -> VideoStream:
    for stream in container.streams.video:
        if not stream.disposition & Disposition.attached_pic:  # such as an album's cover
            return stream
    raise InvalidVideoError("the file has no video stream")


def _check_codec(stream: VideoStream) -> None:
    decoder = stream.codec_context  # None if FFmpeg has none
    if decoder is None or decoder.name not in _CODECS:
        name = decoder.name if decoder else "unknown"
        raise InvalidVideoError(f"its codec is {name}; supported: {', '.join(_CODECS.values())}")
    size = Size(decoder.width, decoder.height)
    if size.pixels > MAX_FRAME_PIXELS:
        raise InvalidVideoError(f"its frames are {size}, which is larger than 8K")
