"""Reads a file's header or its pixels in a media worker. Both calls block, and are thread-safe."""

import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from mmstitch.errors import InvalidImageError, LimitExceededError, UnavailableError
from mmstitch.media.image.header import Header, claimed_format
from mmstitch.media.image.pixels import decoded_bytes
from mmstitch.media.workers import pool
from mmstitch.media.workers.protocol import Job, Result
from mmstitch.media.workers.worker import Worker, WorkerDiedError

logger = logging.getLogger(__name__)

_MIB = 2**20
# A job's memory: this much, and copies of the file, and in a decode copies of the pixels.
_BASE_MEMORY_BYTES = 128 * _MIB
_FILE_COPIES = 3
_PIXEL_COPIES = 5  # WebP's decoder, and HEIC's at 10 bits, need four
# A decode's limit is --max-decode-seconds, plus as much for each so many pixels and file bytes.
_PIXELS_PER_TIME_LIMIT = 100_000_000
_FILE_BYTES_PER_TIME_LIMIT = 16 * _MIB
_SLOW_FORMATS = ("HEIF", "AVIF")  # these video codecs take up to 0.1 s for a megapixel

_MAX_CRASHES = 2  # one may be chance, such as a kill from outside
_MAX_FAILED_STARTS = 3


class CostlyFileError(LimitExceededError):
    """Reading a file takes more CPU time or memory than a sound file of its size would."""


class CrashingFileError(InvalidImageError):
    """A file has crashed two workers."""


HARMFUL_FILE_ERRORS = (CostlyFileError, CrashingFileError)  # such a file goes into quarantine


def read_header(file: bytes, cpu_seconds: float) -> Header:
    job = Job(file_bytes=len(file), cpu_seconds=cpu_seconds, memory_bytes=_memory_for(file))
    with _finished(job, file, "reading its header", "--max-header-seconds") as (_, result):
        assert result.header is not None
        return result.header


@contextmanager
def decode(file: bytes, header: Header, base_cpu_seconds: float) -> Iterator[memoryview]:
    """The pixels as the file stores them, in the worker's buffer: use them within the block."""
    pixel_bytes = decoded_bytes(header.size)
    time_limits = (
        1 + header.size.pixels / _PIXELS_PER_TIME_LIMIT + len(file) / _FILE_BYTES_PER_TIME_LIMIT
    )
    if claimed_format(file) in _SLOW_FORMATS:
        time_limits *= 2
    job = Job(
        file_bytes=len(file),
        cpu_seconds=base_cpu_seconds * time_limits,
        memory_bytes=_memory_for(file) + _PIXEL_COPIES * pixel_bytes,
        header=header,
    )
    with _finished(job, file, "decoding it", "--max-decode-seconds") as (worker, _):
        yield worker.buffer.view(pixel_bytes)


def _memory_for(file: bytes) -> int:
    return _BASE_MEMORY_BYTES + _FILE_COPIES * len(file)


@contextmanager
def _finished(job: Job, file: bytes, step: str, time_flag: str) -> Iterator[tuple[Worker, Result]]:
    """Run a job, on a second worker if the first crashes. Yields the one that succeeded."""
    crashes = 0
    failed_starts = 0
    while crashes < _MAX_CRASHES and failed_starts < _MAX_FAILED_STARTS:
        with pool.borrow() as worker:
            try:
                result = worker.run(job, file)
            except WorkerDiedError as death:
                if death.status == -signal.SIGPROF:
                    raise CostlyFileError(
                        f"{step} takes over {job.cpu_seconds:.3g} seconds of CPU time ({time_flag})"
                    ) from None
                logger.warning("a media worker died, with %s", death)
                if death.had_started:
                    crashes += 1
                else:
                    failed_starts += 1
                continue
            if result.is_out_of_memory:
                raise CostlyFileError(
                    f"{step} takes over {job.memory_bytes // _MIB} MiB of memory, "
                    "which no sound file of its size does"
                )
            if result.problem:
                raise InvalidImageError(result.problem)
            yield worker, result
            return
    if crashes == _MAX_CRASHES:
        raise CrashingFileError(f"{step} crashed two worker processes")
    raise UnavailableError("no media worker starts; see the log")
