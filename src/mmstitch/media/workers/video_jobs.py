"""Scans a video or decodes its frames in a media worker. Both calls block, and are thread-safe."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from importlib.util import find_spec

from mmstitch.errors import InvalidVideoError, UnsupportedError
from mmstitch.media.video.frame_list import is_frame_list, unpack
from mmstitch.media.video.frames import MAX_FRAME_PIXELS, Frame, as_stored, frame_bytes, upright
from mmstitch.media.workers.jobs import memory_for_decoding
from mmstitch.media.workers.protocol import FrameListJob, VideoJob
from mmstitch.media.workers.supervisor import memory_for, run_job
from mmstitch.types.video import VideoInfo

# A decoder holds up to 16 reference frames and one for each thread, of up to 6 bytes a pixel.
_DECODE_BYTES_PER_PIXEL = 160
# A scan decodes a few frames, of a size that it has yet to learn.
_SCAN_FRAME_BYTES = 32 * MAX_FRAME_PIXELS
# A job's limit is its flag's value, plus as much for each so many file bytes and decoded pixels.
_FILE_BYTES_PER_TIME_LIMIT = 16 * 2**20
_PIXELS_PER_TIME_LIMIT = 250_000_000  # four seconds of 1080p
# A frame list's grows with its frames too. They may be in the slowest of the image formats.
_LISTED_FRAMES_PER_TIME_LIMIT = 1000
_LISTED_PIXELS_PER_TIME_LIMIT = 50_000_000


def scan(file: bytes, base_cpu_seconds: float) -> VideoInfo:
    """Raises InvalidVideoError for a file that is not a whole video of an allowed kind."""
    job = _scan_job(file, base_cpu_seconds)
    with closing(run_job(job, file, "scanning it", "--max-header-seconds")) as results:
        result, _ = next(results)
        assert result.video is not None
        return result.video


@contextmanager
def decode(
    file: bytes, video: VideoInfo, frames: Sequence[int], base_cpu_seconds: float
) -> Iterator[Iterator[Frame]]:
    """The frames with these indices, as displayed. The indices ascend, and may repeat.

    Each frame lies in the worker's buffer: resize or copy it before taking the next, which is
    decoded meanwhile. Leaving the block before the iterator has ended stops the worker.
    """
    existing = set(video.listed_frames) or range(video.frame_count)
    if list(frames) != sorted(frames) or not all(index in existing for index in frames):
        raise InvalidVideoError(f"the frames to decode must ascend within its {len(existing)}")
    job = _decode_job(file, video, frames, base_cpu_seconds)
    with closing(_receive_frames(job, file, video)) as received:
        yield received


def _scan_job(file: bytes, base_cpu_seconds: float) -> VideoJob:
    time_limits = 1 + len(file) / _FILE_BYTES_PER_TIME_LIMIT
    if is_frame_list(file):
        time_limits += len(unpack(file).frames) / _LISTED_FRAMES_PER_TIME_LIMIT
        return FrameListJob(
            file_bytes=len(file),
            cpu_seconds=base_cpu_seconds * time_limits,
            memory_bytes=memory_for(file),
        )
    _require_pyav()
    return VideoJob(
        file_bytes=len(file),
        cpu_seconds=base_cpu_seconds * time_limits,
        memory_bytes=memory_for(file) + _SCAN_FRAME_BYTES,
    )


def _decode_job(
    file: bytes, video: VideoInfo, frames: Sequence[int], base_cpu_seconds: float
) -> VideoJob:
    time_limits = 1 + len(file) / _FILE_BYTES_PER_TIME_LIMIT
    if count := len(video.listed_frames):
        time_limits += count / _LISTED_FRAMES_PER_TIME_LIMIT
        time_limits += count * video.size.pixels / _LISTED_PIXELS_PER_TIME_LIMIT
        return FrameListJob(
            file_bytes=len(file),
            cpu_seconds=base_cpu_seconds * time_limits,
            memory_bytes=memory_for_decoding(file, video.size),
            video=video,
            frames=tuple(frames),
        )
    _require_pyav()
    # At worst the video has one keyframe, and all of it is decoded.
    time_limits += video.frame_count * video.size.pixels / _PIXELS_PER_TIME_LIMIT
    return VideoJob(
        file_bytes=len(file),
        cpu_seconds=base_cpu_seconds * time_limits,
        memory_bytes=memory_for(file) + _DECODE_BYTES_PER_PIXEL * video.size.pixels,
        video=video,
        frames=tuple(frames),
    )


def _receive_frames(job: VideoJob, file: bytes, video: VideoInfo) -> Generator[Frame, None, None]:
    waiting = deque(job.frames)
    with closing(run_job(job, file, "decoding it", "--max-decode-seconds")) as results:
        for result, buffer in results:
            # The worker sends a repeated frame once, and after a crash it sends some again.
            while waiting and waiting[0] == result.frame:
                waiting.popleft()
                stored = as_stored(buffer.view(frame_bytes(video)), video)
                yield upright(stored, video)


def has_pyav() -> bool:
    return find_spec("av") is not None


def _require_pyav() -> None:
    if not has_pyav():
        raise UnsupportedError("reading a video needs PyAV: install mmstitch[video]")
