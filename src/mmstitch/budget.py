"""A bound on how much of something is in use at once, for one event loop."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from mmstitch.errors import LimitExceededError, OverloadedError


class Budget:
    def __init__(self, limit: int, unit: str, flag: str) -> None:
        self._limit, self._unit, self._flag = limit, unit, flag
        self._turn = asyncio.Lock()
        self._released = asyncio.Event()
        self.used = 0

    @contextmanager
    def take(self, amount: int, share: float = 1) -> Iterator[None]:
        """Hold `amount`, or refuse at once. Beside others, it may fill `share` of the limit."""
        self._check_possible(amount)
        if self.used and self.used + amount > self._limit * share:
            raise OverloadedError(
                f"busy: {self.used} of {self._limit} {self._unit} are in use ({self._flag})"
            )
        self.used += amount
        try:
            yield
        finally:
            self._release(amount)

    @asynccontextmanager
    async def wait(self, amount: int) -> AsyncIterator[None]:
        """Hold `amount` once it is free. Waiters go in order, so a large one is not starved."""
        self._check_possible(amount)
        async with self._turn:
            while self.used + amount > self._limit:
                self._released.clear()
                await self._released.wait()
            self.used += amount
        try:
            yield
        finally:
            self._release(amount)

    def _check_possible(self, amount: int) -> None:
        # Calling this overload would have clients retry a request that can never fit.
        if amount > self._limit:
            raise LimitExceededError(
                f"the request needs {amount} {self._unit}, "
                f"over the limit of {self._limit} ({self._flag})"
            )

    def _release(self, amount: int) -> None:
        self.used -= amount
        self._released.set()
