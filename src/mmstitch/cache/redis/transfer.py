"""Moves a large entry's chunks between a buffer and Redis's socket. These calls block.

redis-py opens and pools the connection. Its reply parser would copy each chunk several times, so
the chunks are read here, straight into their place.
"""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import BufferedReader
from typing import Any, TypeVar

from redis import exceptions

from mmstitch.cache.entry import CorruptEntryError

_T = TypeVar("_T")

# How many chunks are pipelined. Asking for all at once makes Redis copy the whole entry before
# it sends any, which takes several times as long, and holds up its other clients.
_PIPELINE_DEPTH = 4
_LINE_END = b"\r\n"
_NIL = b"$-1\r\n"


class Deadline:
    """The time at which a transfer's thread must give up. A thread cannot be cancelled."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._end = time.monotonic() + seconds

    def expire(self) -> None:
        """Make the thread give up at its next step."""
        self._end = 0

    def limit(self, steps: Iterable[_T]) -> Iterator[_T]:
        """Yield the steps, and raise TimeoutError in place of the first that would start late."""
        for step in steps:
            if time.monotonic() > self._end:
                raise TimeoutError
            yield step


def read_chunks(
    server: Any, key: str, buffers: Mapping[bytes, memoryview], checksum: Any, deadline: Deadline
) -> None:
    """Fill each buffer from the hash field of its name, and add its bytes to `checksum`."""
    with _borrow(server, deadline) as connection, connection._sock.makefile("rb") as replies:
        fields = list(buffers)
        for field in fields[:_PIPELINE_DEPTH]:
            connection.send_command("HGET", key, field)
        for index, field in enumerate(deadline.limit(fields)):
            _read_value(replies, buffers[field])
            if index + _PIPELINE_DEPTH < len(fields):
                connection.send_command("HGET", key, fields[index + _PIPELINE_DEPTH])
            checksum.update(buffers[field])  # while the chunk is still in the CPU's cache


def write_transaction(server: Any, commands: Sequence[tuple[Any, ...]], deadline: Deadline) -> None:
    """Run the commands as one transaction. If it is cut off midway, Redis runs none of them."""
    transaction = [("MULTI",), *commands, ("EXEC",)]
    with _borrow(server, deadline) as connection:
        packed = connection.pack_commands(transaction)
        connection.send_packed_command(deadline.limit(packed))
        replies = [connection.read_response() for _ in transaction]
    for result in replies[-1]:  # EXEC's reply holds each command's result
        if isinstance(result, Exception):
            raise result


@contextmanager
def _borrow(server: Any, deadline: Deadline) -> Iterator[Any]:
    """A connection from the server's pool, whose socket waits as long as the deadline allows."""
    pool = server.connection_pool
    connection = pool.get_connection()
    try:
        connection._sock.settimeout(deadline.seconds)
        yield connection
        connection._sock.settimeout(connection.socket_timeout)
    except BaseException:
        connection.disconnect()  # replies may still be on their way
        raise
    finally:
        pool.release(connection)


def _read_value(replies: BufferedReader, buffer: memoryview) -> None:
    """Read one bulk string: "$LENGTH", a line end, the bytes, a line end."""
    line = replies.readline()
    if not line.endswith(_LINE_END):
        raise exceptions.ConnectionError("the server closed the connection")
    if line.startswith(b"-"):
        raise exceptions.ResponseError(line[1:].decode(errors="replace").strip())
    if line == _NIL:
        raise CorruptEntryError("one of its chunks is missing")
    if line != b"$%d\r\n" % len(buffer):
        raise CorruptEntryError("its length does not match its shape")
    if replies.readinto(buffer) != len(buffer) or replies.read(len(_LINE_END)) != _LINE_END:
        raise exceptions.ConnectionError("the server closed the connection")
