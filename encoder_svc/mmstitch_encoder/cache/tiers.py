"""Reads go to memory, then Redis. Writes go to memory at once, and to Redis in the background."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from mmstitch.entry import CorruptEntryError, Entry, Key
from mmstitch.layout import Size
from mmstitch.settings import CacheSettings
from mmstitch_encoder.cache.memory import MemoryStore
from mmstitch_encoder.cache.redis_store import RedisStore, StoreError
from mmstitch_encoder.flights import Flights

logger = logging.getLogger(__name__)


class Cache:
    """`fits` says whether an entry has the dtype and shape that this model gives its image."""

    def __init__(self, settings: CacheSettings, fits: Callable[[Entry], bool]) -> None:
        self._fits = fits
        self._memory = MemoryStore(settings.memory_cache_bytes, settings.memory_cache_ttl_seconds)
        self._redis = settings.redis_url and RedisStore(
            settings.redis_url.get_secret_value(),
            settings.redis_timeout_seconds,
            settings.cache_ttl_seconds,
        )
        self._reads: Flights[Entry | None] = Flights()
        self._unwritten: dict[Key, Entry] = {}
        self._max_unwritten_bytes = settings.max_pending_write_bytes
        self._writer: asyncio.Task[None] | None = None
        self.corrupt_entries = 0

    def from_memory(self, key: Key) -> Entry | None:
        return self._memory.get(key) or self._unwritten.get(key)

    async def from_redis(self, key: Key) -> Entry | None:
        if not (redis := self._redis):
            return None
        return await self._reads.run(key, lambda: self._read(redis, key))

    async def size(self, key: Key) -> Size | None:
        if entry := self.from_memory(key):
            return entry.embedding.image_size
        if self._redis:
            with suppress(StoreError, CorruptEntryError):
                return await self._redis.size(key)
        return None

    def put(self, key: Key, entry: Entry) -> None:
        self._memory.put(key, entry)
        if not self._redis:
            return
        pending = sum(len(e.embedding.data) for e in [entry, *self._unwritten.values()])
        if pending > self._max_unwritten_bytes:
            logger.warning("not writing %s: too much is waiting (--max-pending-write-bytes)", key)
            return
        self._unwritten[key] = entry
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write_all(self._redis))

    async def close(self) -> None:
        """Finish the writes that are waiting."""
        if self._writer:
            await self._writer
        if self._redis:
            await self._redis.close()

    async def _read(self, redis: RedisStore, key: Key) -> Entry | None:
        try:
            entry = await redis.get(key)
            if entry and not self._fits(entry):
                raise CorruptEntryError("it has the wrong dtype or shape")
        except StoreError:
            return None
        except CorruptEntryError as error:
            self.corrupt_entries += 1
            logger.warning("ignoring the entry %s: %s", key, error)
            return None
        if entry:
            self._memory.put(key, entry)
        return entry

    async def _write_all(self, redis: RedisStore) -> None:
        while self._unwritten:
            key, entry = next(iter(self._unwritten.items()))
            try:
                with suppress(StoreError):
                    await redis.put(key, entry)
            finally:
                del self._unwritten[key]
