"""Tells a hung replica from a busy one, and ends the calls that wait on a hung one.

A call has no timeout of its own, because a long prefill or a slow tower may take any time. But a
busy replica still answers its health check, or sends something for some request. A hung one does
neither.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from mmstitch.errors import UnavailableError

HUNG_SECONDS = 10
# Silence is counted in ticks, and not read from a clock: our own stall must not count against it.
_TICK_SECONDS = 0.5
_STALE_CHECK_SECONDS = 5  # a check that is this slow while other replies come is given up


class ReplicaHungError(UnavailableError):
    """A replica has sent nothing for so long that it is stopped, deadlocked or cut off."""


class Watchdog:
    """The watch on one replica."""

    def __init__(self, name: str) -> None:
        self.is_hung = False
        self._name = name
        self._has_heard = False  # since the last tick
        self._on_hang: set[Callable[[ReplicaHungError], None]] = set()

    def note_sign_of_life(self) -> None:
        self._has_heard = True

    @contextmanager
    def watching(self, on_hang: Callable[[ReplicaHungError], None]) -> Iterator[None]:
        """Call `on_hang` if the replica hangs during the block. Raises if it has hung already."""
        if self.is_hung:
            raise self._error()
        self._on_hang.add(on_hang)
        try:
            yield
        finally:
            self._on_hang.discard(on_hang)

    @asynccontextmanager
    async def guard(self) -> AsyncIterator[None]:
        """Wait for a reply within the block, which raises ReplicaHungError if the replica hangs."""
        wait = asyncio.timeout(None)
        try:
            async with wait:
                with self.watching(lambda _: wait.reschedule(0)):
                    yield
        except TimeoutError:
            if wait.expired():
                raise self._error() from None
            raise
        self.note_sign_of_life()

    async def run_check(self, check: Coroutine[Any, Any, None]) -> None:
        """Run a health check. Raises its error, or ReplicaHungError if nothing at all comes."""
        task = asyncio.create_task(check)
        waited_seconds = 0.0
        silent_seconds = 0.0
        try:
            while silent_seconds < HUNG_SECONDS:
                self._has_heard = False
                await asyncio.wait([task], timeout=_TICK_SECONDS)
                if task.done():
                    self.is_hung = False
                    return task.result()
                waited_seconds += _TICK_SECONDS
                silent_seconds = 0 if self._has_heard else silent_seconds + _TICK_SECONDS
                if self._has_heard and waited_seconds >= _STALE_CHECK_SECONDS:
                    return None
        finally:
            task.cancel()
        self.is_hung = True
        while self._on_hang:
            self._on_hang.pop()(self._error())
        raise self._error()

    def _error(self) -> ReplicaHungError:
        return ReplicaHungError(f"{self._name} has not answered for {HUNG_SECONDS} seconds")
