"""Name resolution: a host name stands for all its addresses, as a headless Service's does."""

import asyncio
import socket

from mmstitch.runtime.serving import join_address


async def resolve(host_port: str) -> set[str] | None:
    """Every IP:PORT that a HOST:PORT stands for, or None if the lookup failed."""
    host, _, port = host_port.rpartition(":")
    loop = asyncio.get_running_loop()
    try:
        records = await loop.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return None
    return {join_address(str(socket_address[0]), int(port)) for *_, socket_address in records}
