"""Serves --connector-port, at which vLLM's connector fetches entries that Redis lacks so far."""

import asyncio
import hmac
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from mmstitch.cache import direct
from mmstitch.cache.entry import Entry
from mmstitch.cache.keys import Key
from mmstitch.runtime.serving import listen, max_connections
from mmstitch_encoder.cache.tiered import TieredCache
from mmstitch_encoder.metrics import DIRECT_FETCHES

_MAX_TRANSFERS = 256  # a connector that is turned away reads Redis
_REQUEST_SECONDS = 5


class DirectServer:
    """Sends an entry from this encoder's memory, to a caller that has the token for its key."""

    def __init__(self, cache: TieredCache, port: int, transfer_seconds: float) -> None:
        self.port = port
        self._cache = cache
        self._transfer_seconds = transfer_seconds
        self._secret = secrets.token_bytes(32)
        self._transfers = 0
        self._silent: dict[asyncio.StreamWriter, None] = {}  # with no request yet, oldest first

    def token_for(self, key: str) -> str:
        """It opens this one key, until the process ends."""
        return hmac.new(self._secret, key.encode(), "sha256").hexdigest()

    @asynccontextmanager
    async def serving(self, host: str) -> AsyncIterator[None]:
        server = await asyncio.start_server(
            self._handle, sock=listen(host, self.port), backlog=_MAX_TRANSFERS
        )
        try:
            yield
        finally:
            server.close()

    async def _handle(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(OSError, ValueError):  # a timeout is an OSError
                entry = await self._find(await self._read_request(reader, writer))
                if entry and self._transfers < _MAX_TRANSFERS:
                    self._transfers += 1
                    try:
                        await self._send(entry, writer)
                    finally:
                        self._transfers -= 1
                    self._cache.release_write(Key.parse(entry.header.embedding.cache_key))
        finally:
            writer.transport.abort()

    async def _read_request(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> bytes:
        """Among too many connections that have sent nothing, the oldest makes room."""
        if len(self._silent) >= max_connections():
            oldest = next(iter(self._silent))
            del self._silent[oldest]
            oldest.transport.abort()
        self._silent[writer] = None
        try:
            async with asyncio.timeout(_REQUEST_SECONDS):
                return await reader.readline()
        finally:
            self._silent.pop(writer, None)

    async def _find(self, request_line: bytes) -> Entry | None:
        key, token = direct.parse_request_line(request_line)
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
