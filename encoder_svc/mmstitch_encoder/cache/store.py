"""How an encoder uses the durable store. Its failures are misses, except for warming."""

import asyncio

from cachetools import LRUCache

from mmstitch.cache.entry import Entry, EntryHeader
from mmstitch.cache.keys import Key
from mmstitch.cache.tier import Tier, TierError
from mmstitch.errors import NotStoredError, UnavailableError
from mmstitch.memory.arena import Allocate
from mmstitch_encoder.cache.reading import Fits, read_checked
from mmstitch_encoder.cache.writer import BackgroundWriter

# Batches bring hundreds of images at once. They wait here, where no deadline runs, and the rest of
# the tier's threads stay free for live reads.
_CONCURRENT_WARMING_READS = 8
_CONCURRENT_WARMING_WRITES = 8
_MAX_TO_REPLACE = 10_000


class Store:
    """The tier behind Redis. It holds no tiles: they are of use for minutes only."""

    def __init__(self, tier: Tier, max_pending_write_bytes: int, takes_live_traffic: bool) -> None:
        self.tier = tier
        self.corrupt_entries = 0
        self._takes_live_traffic = takes_live_traffic
        self._writer = BackgroundWriter(tier, max_pending_write_bytes)
        self._warming_reads = asyncio.Semaphore(_CONCURRENT_WARMING_READS)
        self._warming_writes = asyncio.Semaphore(_CONCURRENT_WARMING_WRITES)
        self._to_replace: LRUCache[Key, bool] = LRUCache(_MAX_TO_REPLACE)

    async def get(self, key: Key, fits: Fits, allocate: Allocate) -> Entry | None:
        """A damaged file is a miss, and is removed."""
        return await read_checked(self.tier, key, fits, allocate, self._note_corrupt)

    async def get_for_warming(self, key: Key, fits: Fits, allocate: Allocate) -> Entry | None:
        async with self._warming_reads:
            return await self.get(key, fits, allocate)

    async def header_for_warming(self, key: Key) -> EntryHeader | None:
        """Raises UnavailableError if the store fails, so that no encode is spent in vain."""
        try:
            async with self._warming_reads:
                return await self.tier.header(key)
        except TierError as error:
            raise UnavailableError(str(error)) from None

    async def write_for_warming(self, key: Key, entry: Entry) -> None:
        """Raises NotStoredError unless the store took the entry."""
        try:
            async with self._warming_writes:
                await self.tier.put(key, entry)
        except TierError as error:
            raise NotStoredError(f"the entry was not stored: {error}") from None

    def offer(self, key: Key, entry: Entry) -> None:
        """Write what a live request has encoded, in the background, if it belongs here."""
        is_replacement = self._to_replace.pop(key, False)
        if self._takes_live_traffic or is_replacement:
            self._writer.add(key, entry)

    def expect_replacement(self, key: Key) -> None:
        """A file was removed as damaged or stale, so its next encode goes here in any case."""
        self._to_replace[key] = True

    async def withdraw(self, key: Key) -> None:
        """Cancel a write that waits, or wait for one that runs."""
        self._to_replace.pop(key, False)
        await self._writer.withdraw(key)

    async def close(self) -> None:
        await self._writer.drain()
        await self.tier.close()

    def _note_corrupt(self, key: Key) -> None:
        self.corrupt_entries += 1
        self.expect_replacement(key)
