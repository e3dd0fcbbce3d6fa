"""Video files that cost a decoder what a camera's do."""

import io
import secrets
import struct

import av
import numpy as np
from PIL import Image

from bench.inputs import FULL_HD
from mmstitch_cli.bench.photos import photo
from tests.support.clips import packets, remuxed

QUESTION = "What happens in this video?"
SECONDS, FPS, BITS_PER_SECOND = 30, 30, 6_000_000
_PAN_PIXELS = 2  # from one frame to the next
_BOX_HEADER = struct.Struct(">I4s")


def camera_clip(keyframe_interval: int) -> bytes:
    """30 s of 1080p H.264 in an MP4: a pan across a photo, with grain that changes each frame."""
    width, height = FULL_HD
    count = SECONDS * FPS
    scene = Image.open(io.BytesIO(photo(1, width + _PAN_PIXELS * count, height)))
    luma, *chroma = np.asarray(scene.convert("YCbCr")).transpose(2, 0, 1)
    luma = luma.clip(16, 235)
    generator = np.random.default_rng(0)
    grain = generator.integers(0, 6, (2 * height, width), np.uint8)

    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        settings = {"preset": "veryfast", "x264-params": "scenecut=0"}
        stream = container.add_stream("libx264", FPS, settings)
        stream.width, stream.height = width, height
        stream.bit_rate = BITS_PER_SECOND
        stream.gop_size = keyframe_interval
        stream.thread_type = "FRAME"  # one slice a frame, as cameras write
        for index in range(count):
            window = slice(_PAN_PIXELS * index, _PAN_PIXELS * index + width)
            planes = [luma[:, window] + grain[generator.integers(height) :][:height]]
            planes += [plane[::2, window][:, ::2].reshape(-1, width) for plane in chroma]
            frame = av.VideoFrame.from_ndarray(np.concatenate(planes), "yuv420p")
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def looped(clip: bytes, times: int) -> bytes:
    """The clip, so many times in a row."""

    def repeat(once: list[av.Packet]) -> list[av.Packet]:
        ticks = len(once) * once[0].duration
        repeated = []
        for turn in range(times):
            for packet in packets(clip):
                packet.pts += turn * ticks
                packet.dts += turn * ticks
                repeated.append(packet)
        return repeated

    return remuxed(clip, edit=repeat)


def padded(clip: bytes, extra_bytes: int = 32) -> bytes:
    """The same frames in a longer file with a new hash. Players skip an MP4's `free` box."""
    filling = secrets.token_bytes(extra_bytes - _BOX_HEADER.size)
    return clip + _BOX_HEADER.pack(extra_bytes, b"free") + filling
