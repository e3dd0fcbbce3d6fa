"""Keeps requests away from a server that has failed, until a probe finds it well again."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextvars import Context

logger = logging.getLogger(__name__)

_PROBE_PERIOD_SECONDS = 0.25
_LONGEST_REST_SECONDS = 30.0
_RELAPSE_SECONDS = 10.0


class Breaker:
    """The probes run in the background, so after the first failure no request waits for one."""

    def __init__(self) -> None:
        self._causes: dict[str, str] = {}
        self._recoveries: dict[str, tuple[float, float]] = {}  # when, and after what rest
        self._probes: set[asyncio.Task[None]] = set()

    def cause(self, server: str) -> str | None:
        """Why a server is to be left alone, if it is."""
        return self._causes.get(server)

    def trip(self, server: str, cause: str, probe: Callable[[], Awaitable[object]]) -> None:
        if server not in self._causes:
            logger.warning("going on without %s: %s", server, cause)
            self._causes[server] = cause
            task = asyncio.create_task(self._recover(server, probe), context=Context())
            self._probes.add(task)
            task.add_done_callback(self._probes.discard)

    async def close(self) -> None:
        for task in self._probes:
            task.cancel()
        await asyncio.gather(*self._probes, return_exceptions=True)

    async def _recover(self, server: str, probe: Callable[[], Awaitable[object]]) -> None:
        # A server may answer probes, and still be too slow for entries. Each relapse rests longer.
        when, rest = self._recoveries.get(server, (-math.inf, 0))
        is_relapse = time.monotonic() - when < _RELAPSE_SECONDS
        rest = min(3 * rest + 1, _LONGEST_REST_SECONDS) if is_relapse else 0
        await asyncio.sleep(rest)
        while server in self._causes:
            await asyncio.sleep(_PROBE_PERIOD_SECONDS)
            try:
                await probe()
            except Exception as error:
                logger.debug("%s is still away: %r", server, error)
            else:
                logger.info("%s is back", server)
                del self._causes[server]
                self._recoveries[server] = (time.monotonic(), rest)
