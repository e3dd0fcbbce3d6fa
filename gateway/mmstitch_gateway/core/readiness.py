"""Whether the gateway's peers and backend can serve."""

import asyncio
import logging

from mmstitch.errors import MmstitchError
from mmstitch_gateway.core.gateway import Gateway

logger = logging.getLogger(__name__)

_PERIOD_SECONDS = 0.1


class Readiness:
    """The gateway's readiness, for any thread to read. `problem` is None while it is ready."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self.problem: str | None = "starting"

    async def watch(self) -> None:
        """Check what the pools know, until cancelled. Only changes are logged."""
        last_error: type[MmstitchError] | None = None
        while True:
            self._gateway.note_peers()
            try:
                self._gateway.check_peers()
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
            await asyncio.sleep(_PERIOD_SECONDS)
