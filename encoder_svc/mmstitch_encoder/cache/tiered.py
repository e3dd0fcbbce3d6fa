"""The encoder's tiers as one cache: its own memory, then Redis, then the durable store."""

from collections import deque
from collections.abc import Iterable

from mmstitch.cache.entry import Entry, EntryHeader
from mmstitch.cache.keys import Key
from mmstitch.cache.tier import Tier, TierError
from mmstitch.errors import CacheFullError, NotStoredError, UnavailableError, UnsupportedError
from mmstitch.memory.arena import Allocate
from mmstitch.types.layout import Size
from mmstitch.types.results import CacheTier
from mmstitch_encoder.cache.aliases import Aliases
from mmstitch_encoder.cache.policy import WritePolicy
from mmstitch_encoder.cache.reading import Fits, read_checked
from mmstitch_encoder.cache.store import Store
from mmstitch_encoder.cache.warming import WarmingWriter
from mmstitch_encoder.cache.writer import BackgroundWriter
from mmstitch_encoder.metrics import MEMORY_BYTES
from mmstitch_encoder.scheduling.single_flight import SingleFlight

_NOTHING_TO_WARM = "the encoder has no Redis to warm (--redis-url), and no store (--store-url)"


class TieredCache:
    """The memory tier in front of the shared tier, which is Redis, and the store behind both.

    For live traffic, a failure of a tier is a miss. For warming, it is an error if that is the tier
    which is being warmed: the store if there is one, and Redis if eviction is allowed or there is
    no store.
    """

    def __init__(
        self,
        memory: Tier,
        shared: Tier | None,
        max_pending_write_bytes: int,
        allocate: Allocate,
        store: Store | None = None,
    ) -> None:
        """`allocate` gives the buffers for the entries that are read from the shared tier."""
        self._allocate = allocate
        self.memory = memory
        self.shared = shared
        self.store = store
        self.aliases = Aliases(memory, shared)
        self.corrupt_entries = 0
        self._writer = BackgroundWriter(shared, max_pending_write_bytes) if shared else None
        self._warming_writer = WarmingWriter(shared) if shared else None
        self._reads: SingleFlight[Entry | None] = SingleFlight()
        self._store_reads: SingleFlight[Entry | None] = SingleFlight()
        self._stale_removals: SingleFlight[None] = SingleFlight()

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

    async def has_shared(self, key: Key) -> bool:
        """Whether the shared tier answers that it has the entry."""
        try:
            return bool(self.shared and await self.shared.header(key))
        except TierError:
            return False

    async def get_stored(self, key: Key, fits: Fits, defer_write: bool) -> Entry | None:
        """From the store. A hit is promoted, as by `put`."""
        store = self.store
        if store is None:
            return None

        async def read() -> Entry | None:
            entry = await store.get(key, fits, self._allocate)
            if entry:
                await self.put(key, entry, defer_write)
            return entry

        return await self._store_reads.run(key, read)

    async def renew_shared(self, key: Key, policy: WritePolicy) -> EntryHeader | None:
        """The header of an entry that the shared tier has. Its TTL starts again."""
        if self.shared is None:
            if policy.is_live or self.store:
                return None
            raise UnsupportedError(_NOTHING_TO_WARM)
        try:
            return await self.shared.header(key, renew=True)
        except TierError as error:
            if not self.requires_redis(policy):
                return None
            raise UnavailableError(str(error)) from None

    def requires_redis(self, policy: WritePolicy) -> bool:
        """Whether a call fails if Redis lacks the entry. With a store, only one that may evict."""
        if policy.is_live or self.shared is None:
            return False
        return self.store is None or policy is WritePolicy.WARM_EVICTING

    async def copy_for_warming(self, key: Key, fits: Fits, *, from_store: bool) -> Entry | None:
        """An entry that one tier has and the other lacks. It stays out of memory."""
        if from_store and self.store:
            return await self.store.get_for_warming(key, fits, self._allocate)
        return await self._read_checked(self.shared, key, fits) if self.shared else None

    async def require_room_to_warm(self, key: Key, data_bytes: int) -> None:
        """Raises CacheFullError if only Redis could hold it, and would evict others for it."""
        if self._warming_writer and self.store is None:
            await self._warming_writer.require_room(key, data_bytes)

    async def warm(self, key: Key, entry: Entry, policy: WritePolicy, source: CacheTier) -> None:
        """Write an entry to the tiers that it did not come from, and wait."""
        if self.store and source is not CacheTier.STORE:
            await self.store.write_for_warming(key, entry)
        if self._warming_writer and source is not CacheTier.REDIS:
            try:
                await self._warming_writer.write(key, entry, policy is WritePolicy.WARM_EVICTING)
            except (CacheFullError, NotStoredError):
                if self.requires_redis(policy):
                    raise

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

        Memory is cleared even if another tier fails, which then raises.
        """
        removed_images: list[str] = []
        removed_tiles: list[str] = []
        failure = None
        queue = deque(keys)
        while queue:
            key = queue.popleft()
            copies: list[tuple[str, ...]] = []  # for each copy of the entry, the tiles it names
            if self.store and not key.is_tile:
                await self.store.withdraw(key)
                try:
                    copies += await _remove(self.store.tier, key)
                except TierError as error:
                    failure = error
                await self._store_reads.wait_if_running(key)  # or it could promote the entry
            unwritten = await self._writer.withdraw(key) if self._writer else None
            if unwritten:
                copies.append(unwritten.header.tiles)
            if self.shared:
                try:
                    copies += await _remove(self.shared, key)
                except TierError as error:
                    failure = error
            await self._reads.wait_if_running(key)  # or it could put the entry back into memory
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

    async def remove_other_sizes(self, key: Key, size: Size) -> None:
        """Remove each copy of an entry that is for a picture of another size.

        Simultaneous calls share one removal. A slow one could otherwise take the new entry.
        """
        await self._stale_removals.run((key, size), lambda: self._remove_stale(key, size))

    async def close(self) -> None:
        """Finish the writes that are waiting."""
        if self.shared and self._writer:
            await self._writer.drain()
            await self.shared.close()
        if self.store:
            await self.store.close()

    async def _remove_stale(self, key: Key, size: Size) -> None:
        """From the slowest tier to the fastest, because a read under way promotes the entry."""
        if self.store and await _remove_other_size(self.store.tier, key, size):
            self.store.expect_replacement(key)
        await self._store_reads.wait_if_running(key)
        unwritten = self._writer.get(key) if self._writer else None
        if self._writer and unwritten and unwritten.header.embedding.image_size != size:
            await self._writer.withdraw(key)
        if self.shared:
            await _remove_other_size(self.shared, key, size)
        await self._reads.wait_if_running(key)
        await _remove_other_size(self.memory, key, size)

    async def _read(self, shared: Tier, key: Key, fits: Fits) -> Entry | None:
        entry = await self._read_checked(shared, key, fits)
        if entry:
            await self._put_in_memory(key, entry)
        return entry

    async def _read_checked(self, shared: Tier, key: Key, fits: Fits) -> Entry | None:
        return await read_checked(shared, key, fits, self._allocate, self._note_corrupt)

    def _note_corrupt(self, key: Key) -> None:
        self.corrupt_entries += 1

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


async def _remove_other_size(tier: Tier, key: Key, size: Size) -> bool:
    """Returns whether it removed the entry. A tier that fails keeps it."""
    try:
        header = await tier.header(key)
        is_stale = header is not None and header.embedding.image_size != size
        return is_stale and await tier.remove(key)
    except TierError:
        return False
