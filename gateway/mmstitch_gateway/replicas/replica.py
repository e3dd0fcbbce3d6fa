"""The interface of a pool's member, and how a call to one asks for failover."""

import asyncio
import logging
from abc import ABC, abstractmethod

from mmstitch.errors import IncompatibleError, MmstitchError, OverloadedError, UnavailableError
from mmstitch_gateway.replicas.watchdog import Watchdog

logger = logging.getLogger(__name__)

# These are about one replica and not about the request, so another replica may succeed.
REPLICA_ERRORS = (UnavailableError, OverloadedError, IncompatibleError)

_CHECK_PERIOD_SECONDS = 1.0
_CHECK_PERIOD_WHILE_UNHEALTHY_SECONDS = 0.25


class UncheckedError(UnavailableError):
    """A replica is new, and its first check has not ended."""


class ReplicaDiedError(UnavailableError):
    """A replica went away while it worked on a call, so the call may be what ended it."""


class TryNextReplica(Exception):
    """Raised by an attempt on one replica, to make the pool fail over to the next."""

    def __init__(self, cause: MmstitchError, *, may_try_again: bool = False) -> None:
        """With `may_try_again`, this replica gets a second attempt if the others fail too."""
        super().__init__(cause)
        self.cause = cause
        self.may_try_again = may_try_again


class Replica(ABC):
    """The gateway's client of one tokenizer, encoder or vLLM server."""

    def __init__(self, name: str, watchdog: Watchdog) -> None:
        """`name` is for messages, such as "the encoder at 10.0.0.1:8003"."""
        self.name = name
        self.watchdog = watchdog
        # Why it cannot serve, or None while it is healthy.
        self.problem: MmstitchError | None = UncheckedError(f"{name} is not checked")
        # What it declared at its last successful check; see `mmstitch.wire.features`.
        self.features: frozenset[str] = frozenset()
        # How often it has become healthy. Calls that see one death see the same number.
        self.recoveries = 0

    @abstractmethod
    async def check(self) -> None:
        """Run a health check, which raises if it fails. Once it can serve, call `mark_healthy`."""

    @abstractmethod
    async def close(self) -> None:
        """Close its connections, and end any calls on them."""

    async def monitor(self) -> None:
        """Check it again and again, until cancelled."""
        while True:
            try:
                await self.watchdog.run_check(self.check())
            except OverloadedError:
                pass  # it is busy, or we are
            except MmstitchError as error:
                self.mark_unhealthy(error)
            except Exception:
                self.mark_unhealthy(IncompatibleError(f"checking {self.name} failed; see the log"))
                raise
            await asyncio.sleep(
                _CHECK_PERIOD_WHILE_UNHEALTHY_SECONDS if self.problem else _CHECK_PERIOD_SECONDS
            )

    def mark_healthy(self) -> None:
        if self.problem:
            self.recoveries += 1
        self.problem = None

    def mark_unhealthy(self, problem: MmstitchError) -> None:
        is_starting = isinstance(self.problem, UncheckedError)
        if isinstance(problem, IncompatibleError) and type(problem) is not type(self.problem):
            logger.error("%s", problem)
        elif type(problem) is not type(self.problem):
            logger.log(logging.INFO if is_starting else logging.WARNING, "%s", problem)
        # A copy, because a traceback would keep the request that raised it alive.
        self.problem = type(problem)(*problem.args)
