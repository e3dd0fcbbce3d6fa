"""A circuit breaker: keeps requests away from a failed server until a probe succeeds."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextvars import Context

logger = logging.getLogger(__name__)

_PROBE_PERIOD_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 30.0
_FLAPPING_SECONDS = 10.0  # a server that fails this soon after it recovered is flapping


class Breaker:
    """A circuit breaker for each of several servers, by name.

    The probes run in the background, so after the first failure no request waits for one.
    """

    def __init__(self) -> None:
        self._causes: dict[str, str] = {}
        self._recoveries: dict[str, tuple[float, float]] = {}  # when, and after what back-off
        self._probes: set[asyncio.Task[None]] = set()

    def cause(self, server: str) -> str | None:
        """Why a server's circuit is open. None if the server may be used."""
        return self._causes.get(server)

    def trip(self, server: str, cause: str, probe: Callable[[], Awaitable[object]]) -> None:
        """Open a server's circuit, until `probe` returns without raising."""
        if server not in self._causes:
            logger.warning("going on without %s: %s", server, cause)
            self._causes[server] = cause
            # An empty context, so that the probes are not logged and traced as this request's.
            task = asyncio.create_task(self._recover(server, probe), context=Context())
            self._probes.add(task)
            task.add_done_callback(self._probes.discard)

    async def close(self) -> None:
        for task in self._probes:
            task.cancel()
        await asyncio.gather(*self._probes, return_exceptions=True)

    async def _recover(self, server: str, probe: Callable[[], Awaitable[object]]) -> None:
        # A server may answer probes and still be too slow for entries, so flapping backs off.
        recovered_at, backoff = self._recoveries.get(server, (-math.inf, 0))
        is_flapping = time.monotonic() - recovered_at < _FLAPPING_SECONDS
        backoff = min(3 * backoff + 1, _MAX_BACKOFF_SECONDS) if is_flapping else 0
        await asyncio.sleep(backoff)
        while server in self._causes:
            await asyncio.sleep(_PROBE_PERIOD_SECONDS)
            try:
                await probe()
            except Exception as error:
                logger.debug("%s is still away: %r", server, error)
            else:
                logger.info("%s is back", server)
                del self._causes[server]
                self._recoveries[server] = (time.monotonic(), backoff)
