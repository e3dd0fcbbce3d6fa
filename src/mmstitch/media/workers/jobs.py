"""Reads an image's header or pixels in a media worker. Both calls block, and are thread-safe."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from mmstitch.media.image.formats import format_of
from mmstitch.media.image.header import Header
from mmstitch.media.image.pixels import decoded_bytes
from mmstitch.media.workers.protocol import ImageJob
from mmstitch.media.workers.supervisor import (
    CostlyFileError,
    CrashingImageError,
    CrashingVideoError,
    memory_for,
    run_job,
)
from mmstitch.types.layout import Size

_PIXEL_COPIES = 5  # in a decode's memory: WebP's decoder, and HEIC's at 10 bits, need four
# A decode's limit is --max-decode-seconds, plus as much for each so many pixels and file bytes.
_PIXELS_PER_TIME_LIMIT = 100_000_000
_FILE_BYTES_PER_TIME_LIMIT = 16 * 2**20

# Such a file goes into quarantine.
HARMFUL_FILE_ERRORS = (CostlyFileError, CrashingImageError, CrashingVideoError)


def read_header(file: bytes, cpu_seconds: float) -> Header:
    job = ImageJob(file_bytes=len(file), cpu_seconds=cpu_seconds, memory_bytes=memory_for(file))
    with closing(run_job(job, file, "reading its header", "--max-header-seconds")) as results:
        result, _ = next(results)
        assert result.header is not None
        return result.header


def memory_for_decoding(file: bytes, size: Size) -> int:
    return memory_for(file) + _PIXEL_COPIES * decoded_bytes(size)


@contextmanager
def decode(file: bytes, header: Header, base_cpu_seconds: float) -> Iterator[memoryview]:
    """The pixels as the file stores them, in the worker's buffer: use them within the block."""
    pixel_bytes = decoded_bytes(header.size)
    time_limits = (
        1 + header.size.pixels / _PIXELS_PER_TIME_LIMIT + len(file) / _FILE_BYTES_PER_TIME_LIMIT
    )
    if format := format_of(file):
        time_limits *= format.time_factor
    job = ImageJob(
        file_bytes=len(file),
        cpu_seconds=base_cpu_seconds * time_limits,
        memory_bytes=memory_for_decoding(file, header.size),
        header=header,
    )
    with closing(run_job(job, file, "decoding it", "--max-decode-seconds")) as results:
        _, buffer = next(results)
        yield buffer.view(pixel_bytes)
