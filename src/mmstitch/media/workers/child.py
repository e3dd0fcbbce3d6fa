"""The program of a media worker: it does one job after another, until its service has gone.

Its arguments are the medium that it reads, and two file descriptors: the socket to the service,
and the pixel buffer.
"""

import os
import resource
import signal
import socket
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

from mmstitch.errors import InvalidImageError, InvalidVideoError
from mmstitch.media.workers.channel import Channel
from mmstitch.media.workers.pixel_buffer import PixelBuffer
from mmstitch.media.workers.protocol import Job, Result
from mmstitch.media.workers.rlimits import cpu_limit
from mmstitch.memory.usage import data_bytes

_MAX_GROWTH_BYTES = 64 * 2**20  # a worker that keeps more than this between jobs is replaced


class Reader(Protocol):
    """A medium's module. Importing it loads its decoders, so that no job's limits count that."""

    JOB: type[Job]

    def run(self, job: Any, file: bytes, channel: Channel) -> Result:
        """Do a job of the kind JOB, within its limit on memory."""


def main() -> None:
    medium, socket_descriptor, buffer_descriptor = sys.argv[1:]
    connection = socket.socket(fileno=int(socket_descriptor))
    channel = Channel(connection, PixelBuffer(int(buffer_descriptor)))
    reader: Reader = import_module(f"mmstitch.media.workers.{medium}_reader")
    _prepare_process()
    size_at_start = data_bytes()
    while job := channel.receive_job(reader.JOB):
        file = channel.receive_file(job)
        result = _run(reader, job, file, channel)
        del file
        result.is_last = data_bytes() > size_at_start + _MAX_GROWTH_BYTES
        channel.send(result)


def _prepare_process() -> None:
    # A service that is told to stop still needs its workers while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # A core file would hold a caller's pictures.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # If the machine runs out of memory, Linux is to kill a worker rather than its service.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    # The decoders print their own complaints, with which callers could fill the log.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def _run(reader: Reader, job: Job, file: bytes, channel: Channel) -> Result:
    try:
        with cpu_limit(job.cpu_seconds):
            return reader.run(job, file, channel)
    except (InvalidImageError, InvalidVideoError) as error:
        return Result(problem=str(error))
    except MemoryError:
        return Result(is_out_of_memory=True)


if __name__ == "__main__":
    with suppress(ConnectionError):  # the service has gone
        main()
