"""The protocol by which vLLM's connector fetches a new entry straight from its encoder.

Through Redis, a new image's rows would cross the network twice, one crossing after the other.

It is one exchange on a TCP connection. The connector sends a line: the entry's key, a space, and a
token that the encoder gave the gateway for that key. The encoder sends the values, then their
checksum. If it does not have the entry, or the token is wrong, it closes the connection instead.
"""

import socket
import time

import xxhash
from pydantic import BaseModel, Field

_STEP_BYTES = 2**20


class DirectSource(BaseModel, frozen=True):
    """The encoder's address and token for fetching an entry that is not in Redis yet."""

    host: str
    port: int = Field(gt=0, lt=65536)
    token: str = Field(repr=False)


def request_line(key: str, token: str) -> bytes:
    return f"{key} {token}\n".encode()


def parse_request_line(line: bytes) -> tuple[str, str]:
    """The key and the token. Raises ValueError for any other line."""
    key, token = line.decode("ascii").split()
    return key, token


def start_checksum(key: str) -> xxhash.xxh3_128:
    """The checksum covers the key, then the values."""
    return xxhash.xxh3_128(key.encode())


def steps_of(data: memoryview, step_bytes: int = _STEP_BYTES) -> list[memoryview]:
    """Views of `data` that are small enough to stay in the CPU's cache for the checksum."""
    return [data[start : start + step_bytes] for start in range(0, len(data), step_bytes)]


def fetch(
    source: DirectSource, key: str, buffer: memoryview, connect_seconds: float, seconds: float
) -> bool:
    """Fill `buffer` with the entry's values, within about `seconds`. This blocks.

    Returns False if the encoder no longer has the entry. Raises OSError for any other failure.
    """
    deadline = time.monotonic() + seconds
    checksum = start_checksum(key)
    with (
        socket.create_connection((source.host, source.port), connect_seconds) as connection,
        connection.makefile("rb") as reply,
    ):
        connection.sendall(request_line(key, source.token))
        if not reply.peek(1):
            return False
        for step in steps_of(buffer):
            if time.monotonic() > deadline:
                raise TimeoutError("the transfer took too long")
            if reply.readinto(step) != len(step):
                raise ConnectionError("the reply was cut short")
            checksum.update(step)
        if reply.read(checksum.digest_size) != checksum.digest():
            raise ConnectionError("the checksum does not match")
    return True
