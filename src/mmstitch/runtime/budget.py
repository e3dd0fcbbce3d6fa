"""A bound on how much of something is in use at once, for one event loop."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from mmstitch.errors import LimitExceededError, OverloadedError
from mmstitch.runtime.telemetry.metrics import REFUSALS, load_gauges


class Budget:
    """A load limit: a semaphore that is taken in amounts, such as bytes or tokens, with metrics."""

    def __init__(self, limit: int, unit: str, name: str) -> None:
        """The name `queue_tokens` goes with --max-queue-tokens and mmstitch_queue_tokens."""
        self._limit = limit
        self._unit = unit
        self._flag = "--max-" + name.replace("_", "-")
        self._gauge, limit_gauge = load_gauges(name)
        limit_gauge.set(limit)
        self._refusals = REFUSALS.labels(self._flag.removeprefix("--"))
        self._first_waiter = asyncio.Lock()
        self._released = asyncio.Event()
        self.used = 0

    @contextmanager
    def take(self, amount: int, share: float = 1) -> Iterator[None]:
        """Hold `amount`, or raise OverloadedError at once.

        Background work passes a `share` below 1. It is refused once that share of the limit would
        be in use, unless it is alone.
        """
        self._check_possible(amount)
        if self.used and self.used + amount > self._limit * share:
            if share == 1:  # refusing background work is no sign of overload
                self._refusals.inc()
            raise OverloadedError(
                f"busy: {self.used} of {self._limit} {self._unit} are in use ({self._flag})"
            )
        self._add(amount)
        try:
            yield
        finally:
            self._release(amount)

    @asynccontextmanager
    async def wait(self, amount: int) -> AsyncIterator[None]:
        """Hold `amount` once it is free. Waiters go in order, so a large one is not starved."""
        self._check_possible(amount)
        async with self._first_waiter:
            while self.used + amount > self._limit:
                self._released.clear()
                await self._released.wait()
            self._add(amount)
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

    def _add(self, amount: int) -> None:
        self.used += amount
        self._gauge.inc(amount)

    def _release(self, amount: int) -> None:
        self._add(-amount)
        self._released.set()
