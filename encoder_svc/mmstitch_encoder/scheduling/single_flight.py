"""Lets simultaneous callers share one piece of work."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


@dataclass
class _Flight(Generic[_T]):
    task: asyncio.Task[_T]
    waiters: int = 0


class SingleFlight(Generic[_T]):
    """Runs one task for each key. A task goes on while anyone waits for it, and no longer."""

    def __init__(self) -> None:
        self._flights: dict[Hashable, _Flight[_T]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._flights

    async def run(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
        """Wait for the task that is running for `key`, or else start one."""
        if key not in self._flights:
            self._flights[key] = _Flight(asyncio.create_task(work()))
        return await self.join(key)

    async def wait_if_running(self, key: Hashable) -> None:
        """Wait for the task for `key`, if there is one."""
        if key in self._flights:
            await self.join(key)

    async def join(self, key: Hashable) -> _T:
        """Wait for the task that is running for `key`."""
        flight = self._flights[key]
        flight.waiters += 1
        try:
            return await asyncio.shield(flight.task)
        finally:
            flight.waiters -= 1
            if not flight.waiters:
                flight.task.cancel()
                del self._flights[key]
