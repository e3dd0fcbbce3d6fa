"""Runs a job in a worker, and decides whether a failure is the file's fault or the service's."""

import logging
import signal
from collections.abc import Generator

from mmstitch.errors import (
    InvalidImageError,
    InvalidVideoError,
    LimitExceededError,
    UnavailableError,
)
from mmstitch.media.workers import pool
from mmstitch.media.workers.pixel_buffer import PixelBuffer
from mmstitch.media.workers.protocol import Job, Result
from mmstitch.media.workers.worker import WorkerDiedError

logger = logging.getLogger(__name__)

_MIB = 2**20
_BASE_MEMORY_BYTES = 128 * _MIB
_FILE_COPIES = 3
_MAX_CRASHES = 2  # one may be chance, such as a kill from outside
_MAX_FAILED_STARTS = 3


class CostlyFileError(LimitExceededError):
    """Reading a file takes more CPU time or memory than a sound file of its size would."""


class CrashingImageError(InvalidImageError):
    """An image has crashed two workers."""


class CrashingVideoError(InvalidVideoError):
    """A video has crashed two workers."""


def memory_for(file: bytes) -> int:
    """The memory that any job on this file may take, before its pixels are counted."""
    return _BASE_MEMORY_BYTES + _FILE_COPIES * len(file)


def run_job(
    job: Job, file: bytes, step: str, time_flag: str
) -> Generator[tuple[Result, PixelBuffer], None, None]:
    """A job's results, each with the buffer that holds its pixels. Close it to free the worker.

    If the worker crashes, a second one starts the job again, so frames may come twice.
    `step` and `time_flag` are for messages: what the job does, and what sets its CPU time.
    """
    crashes = 0
    failed_starts = 0
    while crashes < _MAX_CRASHES and failed_starts < _MAX_FAILED_STARTS:
        with pool.borrow(job.medium) as worker:
            try:
                for result in worker.run(job, file):
                    _check(result, job, step)
                    yield result, worker.buffer
                return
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
    if crashes == _MAX_CRASHES:
        crashing = CrashingImageError if job.medium == "image" else CrashingVideoError
        raise crashing(f"{step} crashed two worker processes")
    raise UnavailableError("no media worker starts; see the log")


def _check(result: Result, job: Job, step: str) -> None:
    if result.is_out_of_memory:
        raise CostlyFileError(
            f"{step} takes over {job.memory_bytes // _MIB} MiB of memory, "
            "which no sound file of its size does"
        )
    if result.problem:
        invalid = InvalidImageError if job.medium == "image" else InvalidVideoError
        raise invalid(result.problem)
