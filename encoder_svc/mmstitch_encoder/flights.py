"""Lets simultaneous callers share one piece of work."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")
_Note = TypeVar("_Note")


@dataclass
class _Flight(Generic[_T, _Note]):
    task: asyncio.Task[_T]
    note: _Note
    waiters: int = 0


class Flights(Generic[_T, _Note]):
    """Work goes on for as long as anyone waits for it, and no longer."""

    def __init__(self) -> None:
        self._flights: dict[Hashable, _Flight[_T, _Note]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._flights

    def note(self, key: Hashable) -> _Note | None:
        """What the caller that began the work left for those who come later."""
        return self._flights[key].note if key in self._flights else None

    async def run(
        self, key: Hashable, work: Callable[[], Coroutine[Any, Any, _T]], note: _Note
    ) -> _T:
        """Wait for the work under way for `key`, or else start it."""
        if key not in self._flights:
            self._flights[key] = _Flight(asyncio.create_task(work()), note)
        return await self.join(key)

    async def join(self, key: Hashable) -> _T:
        flight = self._flights[key]
        flight.waiters += 1
        try:
            return await asyncio.shield(flight.task)
        finally:
            flight.waiters -= 1
            if not flight.waiters:
                flight.task.cancel()
                del self._flights[key]
