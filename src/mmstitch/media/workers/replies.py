"""The service's end of a worker's socket, which tells a slow worker from a stuck one."""

import io
import socket
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

# A worker that gets less of a core than this is stopped or deadlocked, and not merely starved.
_MIN_CPU_SHARE = 0.01


class Replies(io.RawIOBase):
    """The bytes that a worker sends.

    A read outlasts the socket's timeout for as long as the worker computes, so that a busy machine
    blames no sound file. The worker's own limit on CPU time ends that wait.
    """

    def __init__(self, connection: socket.socket, pid: int) -> None:
        self._connection = connection
        self._pid = pid

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        """Raises TimeoutError once a whole timeout has passed in which the worker did nothing."""
        least_cpu_seconds = 0.0  # the first timeout only starts the watch, so a quick read is free
        while True:
            try:
                return self._connection.recv_into(buffer)
            except TimeoutError:
                used = psutil.Process(self._pid).cpu_times()
                cpu_seconds = used.user + used.system
                if cpu_seconds < least_cpu_seconds:
                    raise
                timeout = self._connection.gettimeout() or 0
                least_cpu_seconds = cpu_seconds + _MIN_CPU_SHARE * timeout
