"""A service's handle on one media worker."""

import io
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress

from mmstitch.media.workers.link import Link
from mmstitch.media.workers.pixel_buffer import PixelBuffer
from mmstitch.media.workers.protocol import RELEASED, STARTED, Job, Medium, Result, to_line

_PROGRAM = "mmstitch.media.workers.child"
# This much of the file is sent with the job, so that a small file takes only one write.
_FIRST_WRITE_BYTES = 2**16
_EXIT_SECONDS = 1

_ONE_BLAS_THREAD = {"OPENBLAS_NUM_THREADS": "1"}  # numpy would start one a core
_VARIABLES = {
    "image": _ONE_BLAS_THREAD,
    "frame_list": _ONE_BLAS_THREAD,
    # glibc would keep the decoder's freed frames, and the worker be replaced after each video.
    "video": _ONE_BLAS_THREAD | {"MALLOC_MMAP_THRESHOLD_": str(256 * 1024)},
}


class WorkerDiedError(Exception):
    """A worker ended without a result, or was killed because it was stuck."""

    def __init__(self, status: int, had_started: bool) -> None:
        super().__init__(f"exit status {status}")
        self.status = status  # negative for a signal
        self.had_started = had_started  # on the file; if not, the file is not the cause


class Worker:
    """A worker process and its pixel buffer. One thread uses it at a time."""

    def __init__(self, medium: Medium) -> None:
        """Starts the process, and does not wait for it. Raises OSError if it cannot."""
        self.is_reusable = True
        with ExitStack() as opened:
            self.buffer = opened.enter_context(closing(PixelBuffer.create()))
            ours, theirs = socket.socketpair()
            opened.enter_context(ours)
            opened.enter_context(theirs)
            descriptors = (theirs.fileno(), self.buffer.descriptor)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", _PROGRAM, medium, *map(str, descriptors)],
                env=os.environ | _VARIABLES[medium],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=descriptors,
                process_group=0,  # so that Ctrl-C reaches only the service
            )
            theirs.close()
            self._link = Link(ours, self._process.pid)
            self._incoming = io.BufferedReader(self._link)
            self._opened = opened.pop_all()

    @property
    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def run(self, job: Job, file: bytes) -> Iterator[Result]:
        """A result for each frame, if any, and then the job's. The buffer holds until the next.

        It blocks, and raises WorkerDiedError if the worker ends. A worker that is left in the
        middle of a job is not reusable.
        """
        self.is_reusable = False
        had_started = False
        with suppress(OSError, ValueError):  # a timeout, a closed socket, or no line of JSON
            self._link.send(to_line(job) + file[:_FIRST_WRITE_BYTES])
            self._link.send(memoryview(file)[_FIRST_WRITE_BYTES:])
            had_started = self._incoming.readline() == STARTED
            while (result := self._receive()).frame is not None:
                yield result
                self._link.send(RELEASED)
            self.is_reusable = not result.is_last
            yield result
            return
        with suppress(subprocess.TimeoutExpired):  # its socket closes just before it exits
            self._process.wait(_EXIT_SECONDS)
        self._process.kill()
        raise WorkerDiedError(self._process.wait(), had_started)

    def _receive(self) -> Result:
        return Result.model_validate_json(self._incoming.readline())

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._opened.close()
