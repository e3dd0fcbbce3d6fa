"""Live requests go before warming."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass


@dataclass(eq=False)
class Priority:
    """An encode's priority. A live request that joins a warming encode raises it in place."""

    is_live: bool = True


class PrioritySemaphore:
    """A semaphore that serves live waiters first, and otherwise in order."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._waiters: dict[asyncio.Future[None], Priority] = {}

    @asynccontextmanager
    async def take(self, priority: Priority) -> AsyncIterator[None]:
        granted = asyncio.get_running_loop().create_future()
        self._waiters[granted] = priority
        self._grant()
        try:
            await asyncio.shield(granted)
            yield
        finally:
            if granted.done():
                self._free += 1
                self._grant()
            else:
                del self._waiters[granted]

    def _grant(self) -> None:
        while self._free and self._waiters:
            first = min(self._waiters, key=lambda waiter: not self._waiters[waiter].is_live)
            del self._waiters[first]
            self._free -= 1
            first.set_result(None)
