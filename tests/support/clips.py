"""Video files as cameras, browsers and editors save them. Each frame shows its own index."""

import io
import struct
import tempfile
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

_BITS = 12  # as black and white bars across a frame's upper half, which survive any codec
_FAST = {
    "libx264": {"preset": "veryfast", "x264-params": "bframes=3:b-adapt=0:scenecut=0"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:pools=none:scenecut=0"},
    "libvpx": {"deadline": "realtime"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8"},
    "libsvtav1": {"preset": "12"},
}


def numbered(index, width=96, height=64):
    """The lower half has a pattern that moves, so that a frame needs those it refers to."""
    y, x = np.mgrid[:height, :width]
    pixels = np.stack([(x + 2 * index) * 5 % 256, (y + index) * 7 % 256, (x + y) % 256], axis=-1)
    bits = index >> (np.arange(width) * _BITS // width) & 1
    pixels[: height // 2] = 255 * bits[:, None]
    return pixels.astype(np.uint8)


def index_shown(pixels):
    height, width, _ = pixels.shape
    bars = pixels[height // 4, (2 * np.arange(_BITS) + 1) * width // (2 * _BITS), 1]
    return sum(1 << bit for bit, value in enumerate(bars) if value > 127)


class _Pipe(io.BytesIO):
    """A recorder cannot go back to write lengths and an index."""

    def seekable(self):
        return False

    def seek(self, *_):
        raise io.UnsupportedOperation


def clip(
    frames=60,
    format="mp4",
    codec="libx264",
    *,
    fps=30,
    size=(96, 64),
    scale=1,
    gop=12,
    pixel_format="yuv420p",
    rotation=0,
    ticks=None,
    audio_seconds=0,
    is_live=False,
    muxer=None,
    encoder=None,
):
    """`ticks` are the frames' times, in units of 1 / fps. It is displayed at `size` * `scale`."""
    file = _Pipe() if is_live else io.BytesIO()
    with av.open(file, "w", format=format, options=muxer or {}) as container:
        video = container.add_stream(codec, fps, _FAST.get(codec, {}) | (encoder or {}))
        width, height = size[::-1] if rotation % 180 else size
        video.width, video.height = width * scale, height * scale
        video.pix_fmt, video.gop_size, video.thread_count = pixel_format, gop, 1
        if rotation:
            video.set_display_rotation(rotation)
        audio = container.add_stream("aac", 8000, layout="mono") if audio_seconds else None
        for index, tick in enumerate(range(frames) if ticks is None else ticks):
            stored = np.ascontiguousarray(np.rot90(numbered(index, *size), -rotation // 90))
            frame = av.VideoFrame.from_ndarray(stored)
            frame.pts, frame.time_base = tick, 1 / Fraction(fps)
            container.mux(video.encode(frame))
        container.mux(video.encode(None))
        if audio:
            _mux_silence(container, audio, audio_seconds)
    return file.getvalue()


def sound(seconds=1):
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        _mux_silence(container, container.add_stream("aac", 8000, layout="mono"), seconds)
    return file.getvalue()


def _mux_silence(container, stream, seconds):
    frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * seconds), np.float32), "fltp", "mono")
    frame.sample_rate, frame.pts = 8000, 0
    container.mux(stream.encode(frame) + stream.encode(None))


def remuxed(source, format="mp4", edit=lambda packets: packets):
    """The same packets in a new container, after `edit`."""
    file = io.BytesIO()
    with av.open(file, "w", format=format) as container:
        _copy_packets(source, container, edit)
    return file.getvalue()


def _copy_packets(source, container, edit):
    with av.open(io.BytesIO(source)) as old:
        stream = container.add_stream_from_template(old.streams.video[0])
        for packet in edit(packets(source)):
            packet.stream = stream
            container.mux(packet)


def trimmed(source, frames):
    """Without its first frames, as an editor cuts without encoding: an edit list hides them."""

    def shift(packets):
        ticks = frames * packets[0].duration
        for packet in packets:
            packet.pts, packet.dts = packet.pts - ticks, packet.dts - ticks
        return packets

    return remuxed(source, edit=shift)


def index_first(source):
    """The muxer moves the index by reading its own output, so it needs a real file."""
    with tempfile.NamedTemporaryFile(suffix=".mp4") as file:
        with av.open(file.name, "w", options={"movflags": "faststart"}) as container:
            _copy_packets(source, container, list)
        return Path(file.name).read_bytes()


def referring_to(source, path):
    """A QuickTime reference movie: the index of a MOV, which says that its media is in `path`."""
    name = str(path).encode()
    absolute_path = struct.pack(">hH", 2, len(name)) + name + bytes(len(name) % 2)
    record = bytes(4 + 150) + absolute_path + struct.pack(">hH", -1, 0)  # a Mac OS alias
    alias = struct.pack(">I4s", 8 + len(record), b"alis") + record
    file = bytearray(source)
    entry = file.rindex(b"dref") + 12  # it has one, of 12 bytes, which means "in this file"
    for parent in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        start = file.rindex(parent, 0, entry) - 4
        (length,) = struct.unpack_from(">I", file, start)
        struct.pack_into(">I", file, start, length + len(alias) - 12)
    file[entry : entry + 12] = alias
    return bytes(file)


def packets(file):
    with av.open(io.BytesIO(file)) as container:
        return [packet for packet in container.demux(video=0) if packet.size]


def played(file):
    """Every frame as displayed, from a plain decode of the whole file."""
    with av.open(io.BytesIO(file)) as container:
        return [
            np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90)
            for frame in container.decode(video=0)
        ]


def packet_spans(file):
    """Where each video packet's data lies in an MP4, in decoding order."""
    return [slice(packet.pos, packet.pos + packet.size) for packet in packets(file)]
