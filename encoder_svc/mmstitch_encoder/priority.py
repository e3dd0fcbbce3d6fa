"""Live requests go before warming."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass


@dataclass(eq=False)
class Priority:
    """Of one encode. A live request that joins a warming one raises it, wherever it is waiting."""

    is_live: bool = True


class Turns:
    """A semaphore that serves live waiters first, and otherwise in order."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._waiting: dict[asyncio.Future[None], Priority] = {}

    @asynccontextmanager
    async def take(self, priority: Priority) -> AsyncIterator[None]:
        turn = asyncio.get_running_loop().create_future()
        self._waiting[turn] = priority
        self._hand_out()
        try:
            await asyncio.shield(turn)
            yield
        finally:
            if self._waiting.pop(turn, None) is None:
                self._free += 1
                self._hand_out()

    def _hand_out(self) -> None:
        while self._free and self._waiting:
            turn = min(self._waiting, key=lambda turn: not self._waiting[turn].is_live)
            del self._waiting[turn]
            self._free -= 1
            turn.set_result(None)
