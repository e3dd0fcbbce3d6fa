"""Writes live traffic's entries to Redis or to the store, in the background."""

import asyncio
import logging
from contextvars import Context
from dataclasses import dataclass

from mmstitch.cache.entry import Entry
from mmstitch.cache.keys import Key
from mmstitch.cache.tier import Tier, TierError
from mmstitch.runtime.priority import Priority, PrioritySemaphore
from mmstitch.runtime.supervision import report_failure
from mmstitch_encoder.metrics import DROPPED_WRITES

logger = logging.getLogger(__name__)

_CONCURRENT_WRITES = 4
_MAX_DEFER_SECONDS = 0.25


@dataclass(frozen=True)
class _Write:
    entry: Entry
    priority: Priority  # live once a request waits for it
    may_start: asyncio.Event
    task: asyncio.Task[bool]


class BackgroundWriter:
    """A bounded queue of writes, of which several run at once. Those that are awaited go first."""

    def __init__(self, tier: Tier, max_pending_bytes: int) -> None:
        self._tier = tier
        self._max_pending_bytes = max_pending_bytes
        self._pending: dict[Key, _Write] = {}
        self._pending_bytes = 0
        self._running: set[Key] = set()
        self._slots = PrioritySemaphore(_CONCURRENT_WRITES)
        # A connector that cannot reach this encoder waits for the write, and releases nothing.
        # So once a deferral runs out, no write is deferred until there is a release again.
        self._expects_releases = True

    def get(self, key: Key) -> Entry | None:
        """An entry whose write has not ended yet."""
        write = self._pending.get(key)
        return write.entry if write else None

    def add(self, key: Key, entry: Entry, defer: bool = False) -> None:
        """Queue a write, or drop it if the queue is full.

        With `defer` it waits briefly for `release`, so that it does not share the link with a
        transfer of the same entry that a request is waiting for.
        """
        if key in self._pending:
            return
        # Tiles may fill half of the queue, so that they cannot crowd out whole images.
        limit = self._max_pending_bytes // 2 if key.is_tile else self._max_pending_bytes
        if self._pending_bytes + len(entry.data) > limit:
            if not key.is_tile:
                logger.warning("not writing %s: too much waits (--max-pending-write-bytes)", key)
                DROPPED_WRITES.inc()
            return
        priority = Priority(namespace=key.namespace, is_live=False)
        may_start = asyncio.Event()
        task = asyncio.create_task(self._write(key, entry, priority, may_start), context=Context())
        task.add_done_callback(lambda _: self._forget(key))
        self._pending[key] = _Write(entry, priority, may_start, task)
        self._pending_bytes += len(entry.data)
        is_filling_up = self._pending_bytes > limit // 2
        if not defer or not self._expects_releases or is_filling_up:
            may_start.set()

    def release(self, key: Key) -> None:
        """Let a write start, if it is deferred."""
        self._expects_releases = True
        if write := self._pending.get(key):
            write.may_start.set()

    async def write(self, key: Key, entry: Entry) -> bool:
        """Queue a write, and wait for it. Returns whether the tier took the entry."""
        self.add(key, entry)
        write = self._pending.get(key)
        if write is None:
            return False
        write.priority.is_live = True
        write.may_start.set()
        await asyncio.wait([write.task])
        return not write.task.cancelled() and write.task.result()

    async def withdraw(self, key: Key) -> Entry | None:
        """Cancel a queued write, or wait for a running one. Returns its entry."""
        write = self._pending.get(key)
        if write is None:
            return None
        if key not in self._running:
            write.task.cancel()
        await asyncio.wait([write.task])
        return write.entry

    async def drain(self) -> None:
        while self._pending:
            await asyncio.wait([write.task for write in self._pending.values()])

    async def _write(
        self, key: Key, entry: Entry, priority: Priority, may_start: asyncio.Event
    ) -> bool:
        try:
            await asyncio.wait_for(may_start.wait(), _MAX_DEFER_SECONDS)
        except TimeoutError:
            self._expects_releases = False
        async with self._slots.take(priority):
            self._running.add(key)
            try:
                await self._tier.put(key, entry)
            except TierError:
                pass
            except Exception:
                report_failure("cache writer")
            else:
                return True
        if not key.is_tile:
            DROPPED_WRITES.inc()
        return False

    def _forget(self, key: Key) -> None:
        self._running.discard(key)
        self._pending_bytes -= len(self._pending.pop(key).entry.data)
