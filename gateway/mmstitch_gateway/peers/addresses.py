"""A host name stands for all its addresses, as a headless Service's does."""

import asyncio
import socket
from collections.abc import Iterable

from mmstitch.runtime.serving import join_address


class Addresses:
    def __init__(self, targets: Iterable[str]) -> None:
        """A target is HOST:PORT, and so is each of its addresses."""
        self.by_target: dict[str, set[str]] = {target: set() for target in targets}

    async def refresh(self) -> None:
        loop = asyncio.get_running_loop()
        for target in self.by_target:
            host, _, port = target.rpartition(":")
            try:
                found = await loop.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
            except (OSError, UnicodeError):
                continue  # a name server's lapse is no reason to drop replicas
            self.by_target[target] = {join_address(str(f[4][0]), int(port)) for f in found}
