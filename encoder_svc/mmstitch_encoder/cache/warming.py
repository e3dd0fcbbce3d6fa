"""Warming's writes to the shared tier. Each is awaited, and by default evicts nothing."""

import asyncio

from mmstitch.cache.entry import Entry
from mmstitch.cache.keys import Key
from mmstitch.cache.tier import Tier, TierError
from mmstitch.errors import CacheFullError, NotStoredError, UnavailableError
from mmstitch.types.cache_reports import room_for_warming
from mmstitch_encoder.scheduling.single_flight import SingleFlight

# The tier runs few transfers at once, and live reads must not queue behind warming for a turn.
_CONCURRENT_LARGE_WRITES = 2
_CONCURRENT_SMALL_WRITES = 16
_LARGE_ENTRY_BYTES = 2**19
# Other encoders count on the same room, unseen. So near the limit, each writes one entry at a time.
_ASSUMED_ENCODERS = 16


class WarmingWriter:
    """The writer of warmed entries. Several writes run at once, if the tier has room for all."""

    def __init__(self, tier: Tier) -> None:
        self._tier = tier
        self._writes: SingleFlight[None] = SingleFlight()
        self._large_slots = asyncio.Semaphore(_CONCURRENT_LARGE_WRITES)
        self._small_slots = asyncio.Semaphore(_CONCURRENT_SMALL_WRITES)
        self._reserved_bytes = 0  # by the writes that are running
        self._write_ended = asyncio.Event()

    async def require_room(self, key: Key, data_bytes: int) -> None:
        """Raises CacheFullError if such an entry would push others out."""
        await self._require_bytes(key, self._peak_bytes(data_bytes))

    async def write(self, key: Key, entry: Entry, allow_eviction: bool) -> None:
        """Raises unless the tier took the entry."""
        try:
            await self._writes.run(
                (key, allow_eviction), lambda: self._write(key, entry, allow_eviction)
            )
        except (TierError, UnavailableError) as error:
            raise NotStoredError(f"the entry was not stored: {error}") from None

    async def _write(self, key: Key, entry: Entry, allow_eviction: bool) -> None:
        needed = self._peak_bytes(len(entry.data))
        is_large = len(entry.data) > _LARGE_ENTRY_BYTES
        async with self._large_slots if is_large else self._small_slots:
            while not await self._write_if_room(key, entry, needed, allow_eviction):
                # Running writes reserve more than they keep, so the room may come when they end.
                if self._reserved_bytes:
                    self._write_ended.clear()
                    await self._write_ended.wait()

    async def _write_if_room(
        self, key: Key, entry: Entry, needed: int, allow_eviction: bool
    ) -> bool:
        """Returns False if there is no room beside the other writes. Raises if there is none."""
        # It reserves before it asks, or several writes would count on the same room.
        reserved_by_others = self._reserved_bytes
        self._reserved_bytes += needed
        must_wait = False
        try:
            if not allow_eviction:
                await self._require_bytes(key, needed + _ASSUMED_ENCODERS * reserved_by_others)
            await self._tier.put(key, entry)
        except CacheFullError:
            if not reserved_by_others:
                raise
            must_wait = True
        finally:
            self._reserved_bytes -= needed
            if not (must_wait and self._reserved_bytes):  # or waiters would keep waking each other
                self._write_ended.set()
        return not must_wait

    async def _require_bytes(self, key: Key, needed: int) -> None:
        try:
            usage = await self._tier.usage(key)
        except TierError as error:
            raise UnavailableError(str(error)) from None
        room = room_for_warming(usage.used_bytes, usage.limit_bytes)
        if room is not None and needed > room:
            raise CacheFullError(
                f"Redis uses {usage.used_bytes} of its {usage.limit_bytes} bytes, and warming "
                "more would push other entries out; raise its maxmemory, or allow eviction"
            )

    def _peak_bytes(self, data_bytes: int) -> int:
        # For a moment Redis holds the command as well as the entry.
        return 2 * self._tier.footprint(data_bytes)
