"""The encoder's tiers as one cache: its own memory, then the tier that the fleet shares."""

import logging
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

from mmstitch.cache.entry import CorruptEntryError, Entry, EntryHeader
from mmstitch.cache.keys import Key
from mmstitch.cache.tier import Tier, TierError
from mmstitch.errors import UnavailableError, UnsupportedError
from mmstitch.memory.arena import Allocate
from mmstitch_encoder.cache.aliases import Aliases
from mmstitch_encoder.cache.policy import WritePolicy
from mmstitch_encoder.cache.warming import WarmingWriter
from mmstitch_encoder.cache.writer import BackgroundWriter
from mmstitch_encoder.metrics import CORRUPT_ENTRIES, MEMORY_BYTES
from mmstitch_encoder.scheduling.single_flight import SingleFlight

logger = logging.getLogger(__name__)

_NOTHING_TO_WARM = "the encoder has no Redis to warm (--redis-url)"

# Whether an entry has the dtype and shape that this model gives its image, video or tile.
Fits = Callable[[EntryHeader], bool]


class TieredCache:
    """The memory tier in front of the shared tier, which is Redis.

    For live traffic, a failure of the shared tier is a miss. For warming, it is an error.
    """

    def __init__(
        self, memory: Tier, shared: Tier | None, max_pending_write_bytes: int, allocate: Allocate
    ) -> None:
        """`allocate` gives the buffers for the entries that are read from the shared tier."""
        self._allocate = allocate
        self.memory = memory
        self.shared = shared
        self.aliases = Aliases(memory, shared)
        self.corrupt_entries = 0
        self._writer = BackgroundWriter(shared, max_pending_write_bytes) if shared else None
        self._warming_writer = WarmingWriter(shared) if shared else None
        self._reads: SingleFlight[Entry | None] = SingleFlight()

    @property
    def warming(self) -> WarmingWriter:
        """Raises UnsupportedError if there is no shared tier."""
        if self._warming_writer is None:
            raise UnsupportedError(_NOTHING_TO_WARM)
        return self._warming_writer

    async def get_local(self, key: Key) -> Entry | None:
        """From the memory tier, or from the queue of writes. It never waits."""
        entry = await self.memory.get(key)
        if entry is None and self._writer:
            return self._writer.get(key)
        return entry

    async def get_shared(self, key: Key, fits: Fits) -> Entry | None:
        """From the shared tier. A hit is copied into the memory tier."""
        shared = self.shared
        if shared is None:
            return None
        return await self._reads.run(key, lambda: self._read(shared, key, fits))

    async def renew_shared(self, key: Key, policy: WritePolicy) -> EntryHeader | None:
        """The header of an entry that the shared tier has. Its TTL starts again."""
        if self.shared is None:
            if policy.is_live:
                return None
            raise UnsupportedError(_NOTHING_TO_WARM)
        try:
            return await self.shared.header(key, renew=True)
        except TierError as error:
            if policy.is_live:
                return None
            raise UnavailableError(str(error)) from None

    async def put(self, key: Key, entry: Entry, defer_write: bool = False) -> None:
        """Into memory at once, and into the shared tier in the background.

        With `defer_write`, that write waits briefly for `release_write`.
        """
        await self._put_in_memory(key, entry)
        if self._writer:
            self._writer.add(key, entry, defer_write)

    def release_write(self, key: Key) -> None:
        if self._writer:
            self._writer.release(key)

    async def write_through(self, key: Key, entry: Entry) -> bool:
        """Write to the shared tier, and wait. Returns whether it took the entry."""
        return await self._writer.write(key, entry) if self._writer else False

    async def evict(
        self, keys: Iterable[Key], fleet_fingerprint: str
    ) -> tuple[list[str], list[str]]:
        """Remove entries and their tiles. Returns the hashes of the images found, and of the tiles.

        Memory is cleared even if the shared tier fails, which then raises.
        """
        removed_images: list[str] = []
        removed_tiles: list[str] = []
        failure = None
        queue = deque(keys)
        while queue:
            key = queue.popleft()
            copies: list[tuple[str, ...]] = []  # for each copy of the entry, the tiles it names
            unwritten = await self._writer.withdraw(key) if self._writer else None
            if unwritten:
                copies.append(unwritten.header.tiles)
            if self.shared:
                try:
                    copies += await _remove(self.shared, key)
                except TierError as error:
                    failure = error
            if key in self._reads:  # it would put the entry back into memory
                await self._reads.join(key)
            copies += await _remove(self.memory, key)
            if copies and not key.is_tile:
                tiles = set[str]().union(*copies)
                removed_images.append(key.sha256)
                removed_tiles += tiles
                queue.extend(key.tile(fleet_fingerprint, tile) for tile in tiles)
        await self._report_memory()
        if failure:
            raise UnavailableError(f"its memory is cleared, but {failure}")
        return removed_images, removed_tiles

    async def close(self) -> None:
        """Finish the writes that are waiting."""
        if self.shared and self._writer:
            await self._writer.drain()
            await self.shared.close()

    async def _read(self, shared: Tier, key: Key, fits: Fits) -> Entry | None:
        try:
            entry = await shared.get(key, self._allocate)
            if entry and not fits(entry.header):
                raise CorruptEntryError("it has the wrong dtype or shape")
        except TierError:
            return None
        except CorruptEntryError as error:
            self.corrupt_entries += 1
            CORRUPT_ENTRIES.inc()
            logger.warning("ignoring the entry %s: %s", key, error)
            # Or its header would go on telling lookups and warming that the image is cached.
            with suppress(TierError):
                await shared.remove(key)
            return None
        if entry:
            await self._put_in_memory(key, entry)
        return entry

    async def _put_in_memory(self, key: Key, entry: Entry) -> None:
        await self.memory.put(key, entry)
        await self._report_memory()

    async def _report_memory(self) -> None:
        usage = await self.memory.usage()
        MEMORY_BYTES.set(usage.used_bytes)


async def _remove(tier: Tier, key: Key) -> list[tuple[str, ...]]:
    """Remove an entry from one tier. Returns a list of its tiles, or no list if it was absent."""
    header = None if key.is_tile else await tier.header(key)
    if not await tier.remove(key):
        return []
    return [header.tiles if header else ()]
