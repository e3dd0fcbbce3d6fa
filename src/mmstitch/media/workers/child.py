"""The program of a media worker: it does one job after another, until its service has gone.

Its arguments are two file descriptors: the socket to the service, and the pixel buffer.
"""

import os
import resource
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from PIL import AvifImagePlugin, Image

from mmstitch.errors import InvalidImageError
from mmstitch.media.image.decode import decode_into
from mmstitch.media.image.header import Header, claimed_format, header_of, open_image
from mmstitch.media.image.pixels import decoded_bytes
from mmstitch.media.workers.pixel_buffer import PixelBuffer
from mmstitch.media.workers.protocol import STARTED, Job, Result, to_line
from mmstitch.memory.usage import data_bytes

_MAX_GROWTH_BYTES = 64 * 2**20  # a worker that keeps more than this between jobs is replaced
# To open a file, libwebp reserves two canvases. It does not touch them, so they take no memory.
_WEBP_CANVAS_BYTES = 2 * 4 * 16384**2
_DECODER_THREADS = 4  # each thread's stack counts against the limit on memory


def main() -> None:
    socket_descriptor, buffer_descriptor = map(int, sys.argv[1:])
    connection = socket.socket(fileno=socket_descriptor)
    incoming = connection.makefile("rb")
    buffer = PixelBuffer(buffer_descriptor)
    _prepare_process()
    size_at_start = data_bytes()
    while line := incoming.readline():
        job = Job.model_validate_json(line)
        file = incoming.read(job.file_bytes)
        connection.sendall(STARTED)
        result = _run(job, file, buffer)
        del file
        result.is_last = data_bytes() > size_at_start + _MAX_GROWTH_BYTES
        connection.sendall(to_line(result))


def _prepare_process() -> None:
    Image.init()  # imports every reader now, and not within a job's limits
    AvifImagePlugin.DEFAULT_MAX_THREADS = _DECODER_THREADS
    # A service that is told to stop still needs its workers while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # A core file would hold a caller's picture.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # If the machine runs out of memory, Linux is to kill a worker rather than its service.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    # The decoders print their own complaints, with which callers could fill the log.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def _run(job: Job, file: bytes, buffer: PixelBuffer) -> Result:
    try:
        with _cpu_limit(job.cpu_seconds):
            if job.header is None:
                return Result(header=_read_header(file, job.memory_bytes))
            pixels = buffer.view(decoded_bytes(job.header.size))
            with _memory_limit(job.memory_bytes):
                decode_into(pixels, file, job.header)
            return Result()
    except InvalidImageError as error:
        return Result(problem=str(error))
    except MemoryError:
        return Result(is_out_of_memory=True)


def _read_header(file: bytes, memory_bytes: int) -> Header:
    untouched_bytes = _WEBP_CANVAS_BYTES if claimed_format(file) == "WEBP" else 0
    with _memory_limit(memory_bytes + untouched_bytes):
        image = open_image(file)
    with _memory_limit(memory_bytes), image:
        return header_of(image, file)


@contextmanager
def _cpu_limit(seconds: float) -> Iterator[None]:
    """Past this CPU time, SIGPROF ends the process, even inside a decoder's C code.

    It is not wall time, so that a busy machine refuses no good file.
    """
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


@contextmanager
def _memory_limit(more_bytes: int) -> Iterator[None]:
    """Allocations fail once the process has grown by this much. Only Linux can enforce it."""
    if sys.platform != "linux":
        yield
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = data_bytes() + more_bytes
    if hard != resource.RLIM_INFINITY:
        limit = min(limit, hard)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


if __name__ == "__main__":
    with suppress(ConnectionError):  # the service has gone
        main()
