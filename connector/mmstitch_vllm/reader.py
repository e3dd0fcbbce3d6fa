"""Reads entries in the background, so that vLLM's scheduler never waits for one."""

import asyncio
import base64
import logging
import threading
import time
from concurrent.futures import Future
from contextlib import suppress

from mmstitch.cache import direct
from mmstitch.cache.direct import DirectSource
from mmstitch.cache.entry import CorruptEntryError
from mmstitch.cache.keys import Key
from mmstitch.cache.redis.tier import open_redis
from mmstitch.cache.references import Reference
from mmstitch.cache.tier import TierError, transfer_seconds
from mmstitch.errors import SetupError
from mmstitch.settings import RedisSettings

logger = logging.getLogger(__name__)

EnclosedRows = str  # an entry's values as base64, in the request itself
# Where to read an entry from. None stands for Redis.
Source = EnclosedRows | DirectSource | None

# Decoding holds the GIL, which the scheduler needs, so it goes in steps. A multiple of four.
_BASE64_STEP = 2**18
_POLL_SECONDS = 0.01
_SKIP_ENCODER_SECONDS = 30


class Reader:
    """An event loop on a thread of its own, with a client of the shared tier."""

    def __init__(self, settings: RedisSettings) -> None:
        tier = open_redis(settings)
        if tier is None:
            raise SetupError("the mmstitch connector needs the encoders' MMSTITCH_REDIS_URL")
        self._tier = tier
        self._timeout_seconds = settings.redis_timeout_seconds
        self._skipped_encoders: set[str] = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="mmstitch", daemon=True)
        self._thread.start()

    def read(self, reference: Reference, source: Source, buffer: memoryview) -> Future[None]:
        """Start to fill `buffer` with all of the entry's rows."""
        if isinstance(source, EnclosedRows):
            work = _decode(source, buffer)
        elif source is None:
            work = self._read_redis(reference, buffer)
        else:
            work = self._read_new_entry(reference, source, buffer)
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._tier.close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    async def _read_new_entry(
        self, reference: Reference, source: DirectSource, buffer: memoryview
    ) -> None:
        """From its encoder, or else from Redis once the encoder's write has landed."""
        seconds = transfer_seconds(self._timeout_seconds, len(buffer))
        if await self._fetch(reference, source, buffer, seconds):
            return
        key = Key.parse(reference.key)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if await self._tier.header(key):
                break
            await asyncio.sleep(_POLL_SECONDS)
        await self._read_redis(reference, buffer)

    async def _fetch(
        self, reference: Reference, source: DirectSource, buffer: memoryview, seconds: float
    ) -> bool:
        """Whether the encoder sent the entry. One that fails is skipped for a while."""
        encoder = f"{source.host} port {source.port}"
        if encoder in self._skipped_encoders:
            return False
        try:
            return await asyncio.to_thread(
                direct.fetch, source, reference.key, buffer, self._timeout_seconds, seconds
            )
        except OSError as error:
            logger.warning(
                "cannot fetch from the encoder's --connector-port at %s (%s); "
                "its new images will wait for Redis",
                encoder,
                error,
            )
            self._skipped_encoders.add(encoder)
            self._loop.call_later(_SKIP_ENCODER_SECONDS, self._skipped_encoders.discard, encoder)
            return False

    async def _read_redis(self, reference: Reference, buffer: memoryview) -> None:
        def our_buffer(size: int) -> memoryview:
            if size != len(buffer):
                raise LookupError("it has another dtype or shape")
            return buffer

        key = Key.parse(reference.key)
        try:
            entry = await self._tier.get(key, our_buffer)
        except CorruptEntryError:
            # Or its header would go on telling the encoders that it need not be written again.
            with suppress(TierError):
                await self._tier.remove(key)
            raise
        if entry is None:
            raise LookupError("it is not in this Redis")
        embedding = entry.header.embedding
        if (embedding.dtype, embedding.shape) != (reference.dtype, reference.shape):
            raise LookupError("it has another dtype or shape")


async def _decode(text: str, buffer: memoryview) -> None:
    end = 0
    for position in range(0, len(text), _BASE64_STEP):
        data = base64.b64decode(text[position : position + _BASE64_STEP])
        start, end = end, end + len(data)
        if end > len(buffer):
            break
        buffer[start:end] = data
        await asyncio.sleep(0)
    if end != len(buffer):
        raise ValueError("the enclosed values are not of its dtype and shape")
