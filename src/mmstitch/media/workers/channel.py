"""A worker's end of the protocol: its socket to the service, and the pixel buffer."""

import socket

from mmstitch.media.workers.pixel_buffer import PixelBuffer
from mmstitch.media.workers.protocol import STARTED, Job, Result, to_line


class Channel:
    """Receives jobs and sends results. It never writes over a frame that the service is reading."""

    def __init__(self, connection: socket.socket, buffer: PixelBuffer) -> None:
        self._connection = connection
        self._incoming = connection.makefile("rb")
        self._buffer = buffer
        self._is_buffer_lent = False

    def receive_job(self, kind: type[Job]) -> Job | None:
        """The next job, or None once the service has gone."""
        line = self._incoming.readline()
        return kind.model_validate_json(line) if line else None

    def receive_file(self, job: Job) -> bytes:
        file = self._incoming.read(job.file_bytes)
        self._connection.sendall(STARTED)
        return file

    def pixels(self, size: int) -> memoryview:
        """So many bytes of the pixel buffer, to write to."""
        self._wait_for_release()
        return self._buffer.view(size)

    def send(self, result: Result) -> None:
        """It does not wait for a frame to be read, so the next one is decoded meanwhile."""
        self._wait_for_release()
        self._connection.sendall(to_line(result))
        self._is_buffer_lent = result.frame is not None

    def _wait_for_release(self) -> None:
        if self._is_buffer_lent:
            self._incoming.readline()
            self._is_buffer_lent = False
