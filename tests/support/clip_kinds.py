"""Each kind of video file that people bring, all displayed at 96x64."""

from fractions import Fraction
from functools import cache

from tests.support import clips
from tests.support.clips import clip

NTSC = Fraction(30000, 1001)
OPEN_GOP = {"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"}
INTRA_REFRESH = {"x264-params": "intra-refresh=1:bframes=0:scenecut=0"}
SIXTY = range(60)

# How to write each kind, the indices that its frames show, and its length in seconds.
KINDS = {
    "index last": (clip, SIXTY, 2),
    "index first": (lambda: clips.index_first(clip()), SIXTY, 2),
    "fragments": (lambda: clip(muxer={"movflags": "frag_keyframe+empty_moov"}), SIXTY, 2),
    "one fragment in the header": (lambda: clip(muxer={"movflags": "frag_keyframe"}), SIXTY, 2),
    "edit list": (lambda: clips.trimmed(clip(), 15), range(15, 60), 1.5),
    "data after the last box": (lambda: clip() + b"\xff" * 40, SIXTY, 2),
    "NTSC rate": (lambda: clip(fps=NTSC), SIXTY, 2.002),
    "one keyframe": (lambda: clip(gop=250), SIXTY, 2),
    "open GOP": (lambda: clip(encoder=OPEN_GOP), SIXTY, 2),
    "intra refresh": (lambda: clip(encoder=INTRA_REFRESH), SIXTY, 2),
    "rotated by 90": (lambda: clip(format="mov", rotation=90), SIXTY, 2),
    "rotated by 180": (lambda: clip(format="mov", rotation=180), SIXTY, 2),
    "rotated by 270": (lambda: clip(format="mov", rotation=270), SIXTY, 2),
    "HEVC": (lambda: clip(codec="libx265"), SIXTY, 2),
    "phone": (
        lambda: clip(60, "mov", "libx265", pixel_format="yuv420p10le", rotation=270),
        SIXTY,
        2,
    ),
    "live WebM": (lambda: clip(60, "webm", "libvpx", is_live=True), SIXTY, 2),
    "VP9": (lambda: clip(60, "webm", "libvpx-vp9"), SIXTY, 2),
    "AV1": (lambda: clip(codec="libsvtav1"), SIXTY, 2),
    "MPEG-4": (lambda: clip(codec="mpeg4"), SIXTY, 2),
    "Motion JPEG": (lambda: clip(6, "mov", "mjpeg", pixel_format="yuvj420p"), range(6), 0.2),
    "ProRes": (lambda: clip(6, "mov", "prores", pixel_format="yuv422p10le"), range(6), 0.2),
    "longer audio": (lambda: clip(format="matroska", audio_seconds=3), SIXTY, 2),
    "variable rate": (
        lambda: clip(format="matroska", ticks=[*range(54), *range(64, 120, 11)]),
        SIXTY,
        4,
    ),
    "one frame": (lambda: clip(1), range(1), 1 / 30),
    "two frames": (lambda: clip(2), range(2), 2 / 30),
    "three frames": (lambda: clip(3), range(3), 3 / 30),
}


@cache
def file_of(kind):
    return KINDS[kind][0]()
