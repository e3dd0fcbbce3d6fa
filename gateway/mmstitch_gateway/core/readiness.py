"""Whether the gateway's peers and backend can serve: at start-up, and then in the background."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from mmstitch.errors import IncompatibleError, MmstitchError, SetupError
from mmstitch_gateway.backends.base import Backend

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 5.0
_PERIOD_SECONDS = 1.0
_PERIOD_WHILE_UNREADY_SECONDS = 0.2


async def require_compatible(backend: Backend) -> None:
    """Fail the start if the backend's servers answer, and none of them is set up for us."""
    try:
        await backend.check(_TIMEOUT_SECONDS)
    except IncompatibleError as error:
        raise SetupError(str(error)) from None
    except MmstitchError:
        pass  # they may still be starting


class Readiness:
    """The result of a health check that repeats. `problem` is None while the gateway is ready."""

    def __init__(self, check: Callable[[float], Awaitable[None]]) -> None:
        """`check` takes a timeout, and raises if the gateway cannot serve."""
        self._check = check
        self.problem: str | None = "starting"

    async def watch(self) -> None:
        """Check until cancelled. Only changes are logged."""
        last_error: type[MmstitchError] | None = None
        while True:
            try:
                await self._check(_TIMEOUT_SECONDS)
            except MmstitchError as error:
                if type(error) is not last_error:
                    logger.info("not ready: %s", error)
                self.problem = str(error)
                last_error = type(error)
            else:
                if self.problem:
                    logger.info("ready")
                self.problem = None
                last_error = None
            await asyncio.sleep(_PERIOD_WHILE_UNREADY_SECONDS if last_error else _PERIOD_SECONDS)
