"""The service's end of a worker's socket, which tells a slow worker from a stuck one."""

import io
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import psutil

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_Buffer = TypeVar("_Buffer")

_WATCH_SECONDS = 5.0
# A worker that gets less of a core than this is stopped or deadlocked, and not merely starved.
_MIN_CPU_SHARE = 0.01


class Link(io.RawIOBase):
    """The bytes to and from a worker.

    A call waits for as long as the worker computes, so that a busy machine blames no sound file.
    The worker's own limit on CPU time ends that wait. If it is stuck, the call raises TimeoutError.
    """

    def __init__(self, connection: socket.socket, pid: int) -> None:
        connection.settimeout(_WATCH_SECONDS)
        self._connection = connection
        self._pid = pid

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        return self._while_it_computes(self._connection.recv_into, buffer)

    def send(self, data: bytes | memoryview) -> None:
        unsent = memoryview(data)
        while unsent:
            count = self._while_it_computes(self._connection.send, unsent)
            unsent = unsent[count:]

    def _while_it_computes(self, transfer: Callable[[_Buffer], int], buffer: _Buffer) -> int:
        least_cpu_seconds = 0.0  # the watch starts at the first timeout, so a quick call is free
        while True:
            try:
                return transfer(buffer)
            except TimeoutError:
                cpu_seconds = self._cpu_seconds()
                if cpu_seconds < least_cpu_seconds:
                    raise
                least_cpu_seconds = cpu_seconds + _MIN_CPU_SHARE * _WATCH_SECONDS

    def _cpu_seconds(self) -> float:
        """0 if the system does not tell, so that the worker counts as stuck."""
        try:
            used = psutil.Process(self._pid).cpu_times()
        except psutil.Error:
            return 0
        return used.user + used.system
