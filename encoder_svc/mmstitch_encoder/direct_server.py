"""Serves --connector-port, at which vLLM's connector fetches entries that Redis lacks so far."""

import asyncio
import hmac
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from mmstitch.cache import direct
from mmstitch.cache.entry import Entry
from mmstitch.cache.keys import Key
from mmstitch.runtime.serving import listen
from mmstitch_encoder.cache.tiered import TieredCache
from mmstitch_encoder.metrics import DIRECT_FETCHES

_MAX_CONNECTIONS = 256  # a connector that is turned away reads Redis
_REQUEST_SECONDS = 5


class DirectServer:
    """Sends an entry from this encoder's memory, to a caller that has the token for its key."""

    def __init__(self, cache: TieredCache, port: int, transfer_seconds: float) -> None:
        self.port = port
        self._cache = cache
        self._transfer_seconds = transfer_seconds
        self._secret = secrets.token_bytes(32)
        self._connections = 0

    def token_for(self, key: str) -> str:
        """It opens this one key, until the process ends."""
        return hmac.new(self._secret, key.encode(), "sha256").hexdigest()

    @asynccontextmanager
    async def serving(self, host: str) -> AsyncIterator[None]:
        server = await asyncio.start_server(self._handle, sock=listen(host, self.port))
        try:
            yield
        finally:
            server.close()

    async def _handle(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections += 1
        try:
            with suppress(OSError, ValueError):  # a timeout is an OSError
                if self._connections <= _MAX_CONNECTIONS and (entry := await self._find(reader)):
                    await self._send(entry, writer)
                    self._cache.release_write(Key.parse(entry.header.embedding.cache_key))
        finally:
            self._connections -= 1
            writer.transport.abort()

    async def _find(self, reader: asyncio.StreamReader) -> Entry | None:
        async with asyncio.timeout(_REQUEST_SECONDS):
            key, token = direct.parse_request_line(await reader.readline())
        if not hmac.compare_digest(token, self.token_for(key)):
            return None
        return await self._cache.get_local(Key.parse(key))

    async def _send(self, entry: Entry, writer: asyncio.StreamWriter) -> None:
        checksum = direct.start_checksum(entry.header.embedding.cache_key)
        async with asyncio.timeout(self._transfer_seconds):
            for step in direct.steps_of(entry.data):
                checksum.update(step)
                writer.write(step)
                await writer.drain()
                await asyncio.sleep(0)  # a socket that keeps up would let nothing else run
            writer.write(checksum.digest())
            DIRECT_FETCHES.inc()
            writer.close()
            await writer.wait_closed()
