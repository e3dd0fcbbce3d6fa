"""Who goes next: live requests before warming, and namespaces in turn."""

import asyncio
import itertools
from collections import Counter
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")


@dataclass(eq=False, kw_only=True)
class Priority:
    """Whose work it is, and whether a request waits for it."""

    namespace: str = ""
    is_live: bool = True
    on_live: list[Callable[[], None]] = field(default_factory=list, init=False, repr=False)

    def make_live(self) -> None:
        """For a live request that joins a warming encode."""
        self.is_live = True
        for callback in self.on_live:
            callback()


class PrioritySemaphore:
    """A semaphore that serves live waiters first, then the namespace that holds the fewest slots.

    Namespaces that hold equally many take turns, and each one's waiters go in order.
    """

    def __init__(self, count: int, *, spare: int = 0, max_warming: int | None = None) -> None:
        """Only a namespace that holds no slot gets a `spare` one, so it need not wait for any.

        Work that is not live holds at most `max_warming` slots.
        """
        self.max_holders = count + spare
        self._count = count
        self._max_warming = max_warming
        self._holders: dict[asyncio.Future[None], Priority] = {}
        self._held: Counter[str] = Counter()
        self._waiters: dict[asyncio.Future[None], Priority] = {}
        self._turns = itertools.count(1)
        self._last_turn: dict[str, int] = {}  # by namespace, until no slot is held

    @asynccontextmanager
    async def take(self, priority: Priority) -> AsyncIterator[None]:
        granted = asyncio.get_running_loop().create_future()
        self._waiters[granted] = priority
        priority.on_live.append(self._grant)
        self._grant()
        try:
            await asyncio.shield(granted)
            yield
        finally:
            priority.on_live.remove(self._grant)
            if granted.done():
                del self._holders[granted]
                self._held -= Counter([priority.namespace])
                self._grant()
            else:
                del self._waiters[granted]

    def _grant(self) -> None:
        while self._waiters and self._held.total() < self.max_holders:
            eligible = list(self._waiters)
            if self._held.total() >= self._count:
                eligible = [w for w in eligible if self._waiters[w].namespace not in self._held]
            if not self._has_room_for_warming():
                eligible = [w for w in eligible if self._waiters[w].is_live]
            if not eligible:
                return
            first = min(eligible, key=self._rank)
            self._holders[first] = self._waiters.pop(first)
            namespace = self._holders[first].namespace
            self._held[namespace] += 1
            self._last_turn[namespace] = next(self._turns)
            first.set_result(None)
        if not self._held:
            self._last_turn.clear()

    def _has_room_for_warming(self) -> bool:
        if self._max_warming is None:
            return True
        return sum(not holder.is_live for holder in self._holders.values()) < self._max_warming

    def _rank(self, waiter: asyncio.Future[None]) -> tuple[bool, int, int]:
        priority = self._waiters[waiter]
        namespace = priority.namespace
        return not priority.is_live, self._held[namespace], self._last_turn.get(namespace, 0)


async def run_to_end(
    threads: Executor, work: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs
) -> _T:
    """Run `work` on a thread. If cancelled, wait for it to end, so that its slot stays taken."""
    context = copy_context()
    future = threads.submit(lambda: context.run(work, *args, **kwargs))
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        if not future.cancel():
            await asyncio.gather(asyncio.wrap_future(future), return_exceptions=True)
        raise


class FairThreads:
    """A thread pool at which namespaces take turns."""

    def __init__(self, count: int, name: str, *, spare: int = 1) -> None:
        self._slots = PrioritySemaphore(count, spare=spare)
        self._threads = ThreadPoolExecutor(self._slots.max_holders, name)

    async def run(
        self, namespace: str, work: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs
    ) -> _T:
        async with self._slots.take(Priority(namespace=namespace)):
            return await run_to_end(self._threads, work, *args, **kwargs)
