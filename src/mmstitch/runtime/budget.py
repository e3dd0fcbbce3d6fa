"""A bound on how much of something is in use at once, shared between namespaces.

One namespace may use all of a limit, and its requests cannot be taken back when a second one
arrives. So there is a reserve of half the limit again, for namespaces that hold less than an equal
share. The first is refused until the total is back under the limit.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from mmstitch.errors import LimitExceededError, OverloadedError
from mmstitch.runtime.telemetry.metrics import REFUSALS, load_gauges

_RESERVE = 0.5  # of the limit
_BACKGROUND_FRACTION = 0.25


class Budget:
    """A load limit: a semaphore that is taken in amounts, such as bytes. For one event loop."""

    def __init__(
        self, limit: int, unit: str, name: str, reclaim: Callable[[], None] = lambda: None
    ) -> None:
        """The name `queue_tokens` goes with --max-queue-tokens and mmstitch_queue_tokens.

        `reclaim` is called before a refusal, to release what its holders are not using.
        """
        self.limit = limit
        self._limit_with_reserve = limit + math.ceil(_RESERVE * limit)
        self._unit = unit
        self._flag = "--max-" + name.replace("_", "-")
        self._reclaim = reclaim
        self._gauge, limit_gauge = load_gauges(name)
        limit_gauge.set(limit)
        self._refusals = REFUSALS.labels(self._flag.removeprefix("--"))
        self._first_waiter = asyncio.Lock()
        self._released = asyncio.Event()
        self._used_by: dict[str, int] = {}  # the namespaces that hold any
        self.used = 0

    def require_room(self, amount: int, namespace: str) -> None:
        """Raise OverloadedError unless `amount` could be taken now."""
        self._check_possible(amount)
        if not self._has_room(amount, namespace):
            self._reclaim()
        if not self._has_room(amount, namespace):
            self._refusals.inc()
            raise self._busy()

    def require_under(self, fraction: float, own: int) -> None:
        """Raise OverloadedError if, apart from `own`, over `fraction` of the limit is in use."""
        if self.used - own > self.limit * fraction:
            raise self._busy()  # and not counted: it is no sign of overload

    def holds_average_or_more(self, namespace: str) -> bool:
        """Whether a namespace holds at least as much as the average one does."""
        own = self._used_by.get(namespace, 0)
        return own > 0 and own * len(self._used_by) >= self.used

    @contextmanager
    def take(self, amount: int, namespace: str, fraction: float = 1) -> Iterator[None]:
        """Hold `amount`, or raise OverloadedError at once.

        Background work passes a `fraction` below 1. It is refused once that much of the limit
        would be in use, unless it is alone.
        """
        self._check_possible(amount)
        if fraction < 1 and self.used and self.used + amount > self.limit * fraction:
            raise self._busy()  # and not counted: it is no sign of overload
        self.acquire(amount, namespace)
        try:
            yield
        finally:
            self.release(amount, namespace)

    @asynccontextmanager
    async def wait(self, amount: int, namespace: str) -> AsyncIterator[None]:
        """Hold `amount` once it is free. Waiters go in order, and none uses the reserve."""
        self._check_possible(amount)
        async with self._first_waiter:
            while self.used + amount > self.limit:
                self._released.clear()
                await self._released.wait()
            self._count(amount, namespace)
        try:
            yield
        finally:
            self.release(amount, namespace)

    def acquire(self, amount: int, namespace: str) -> None:
        """Hold `amount` until `release`, or raise OverloadedError."""
        self.require_room(amount, namespace)
        self._count(amount, namespace)

    def release(self, amount: int, namespace: str) -> None:
        self._count(-amount, namespace)
        self._released.set()

    def _count(self, change: int, namespace: str) -> None:
        self.used += change
        self._gauge.inc(change)
        own = self._used_by.pop(namespace, 0) + change
        if own:
            self._used_by[namespace] = own

    def _has_room(self, amount: int, namespace: str) -> bool:
        total = self.used + amount
        if total <= self.limit:
            return True
        if total > self._limit_with_reserve:
            return False
        if namespace not in self._used_by:
            return True
        equal_share = self.limit / len(self._used_by)
        return self._used_by[namespace] + amount <= equal_share

    def _check_possible(self, amount: int) -> None:
        # Calling this overload would have clients retry a request that can never fit.
        if amount > self.limit:
            raise LimitExceededError(
                f"the request needs {amount} {self._unit}, "
                f"over the limit of {self.limit} ({self._flag})"
            )

    def _busy(self) -> OverloadedError:
        return OverloadedError(
            f"busy: {self.used} of {self.limit} {self._unit} are in use ({self._flag})"
        )


class Reservation:
    """One request's part of a budget, which grows and shrinks. With no budget, it is free."""

    def __init__(self, budget: Budget | None = None, namespace: str = "") -> None:
        self._budget = budget
        self._namespace = namespace
        self.amount = 0

    def require_room(self, amount: int) -> None:
        """Raise OverloadedError unless it could grow by `amount` now."""
        if self._budget:
            self._budget.require_room(amount, self._namespace)

    def give_way(self) -> None:
        """Raise OverloadedError if other requests hold over a quarter of the budget.

        It is for warming a video, which holds its file for as long as live work keeps it waiting.
        """
        if self._budget:
            self._budget.require_under(_BACKGROUND_FRACTION, own=self.amount)

    def grow(self, amount: int) -> None:
        """Hold more, or raise OverloadedError."""
        if self._budget:
            self._budget.acquire(amount, self._namespace)
        self.amount += amount

    def shrink(self, amount: int) -> None:
        amount = min(amount, self.amount)
        if self._budget:
            self._budget.release(amount, self._namespace)
        self.amount -= amount

    def release(self) -> None:
        self.shrink(self.amount)
