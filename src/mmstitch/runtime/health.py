"""Whether a service should be restarted, and whether it should get requests."""

import time
from collections.abc import Callable

_STUCK_SECONDS = 60


class Health:
    """A service's liveness and readiness. Thread-safe; each check returns the problem, or None."""

    def __init__(self, problem: Callable[[], str | None] = lambda: None) -> None:
        self.is_stopping = False
        self._problem = problem
        self._last_beat = time.monotonic()

    def beat(self) -> None:
        """Record a heartbeat. The event loop calls it several times a second."""
        self._last_beat = time.monotonic()

    def stuck(self) -> str | None:
        """The liveness check. It ignores load, peers and Redis: a restart would fix none."""
        seconds = time.monotonic() - self._last_beat
        return f"no work for {seconds:.0f} seconds" if seconds > _STUCK_SECONDS else None

    def unready(self) -> str | None:
        """The readiness check."""
        return "shutting down" if self.is_stopping else self._problem()
