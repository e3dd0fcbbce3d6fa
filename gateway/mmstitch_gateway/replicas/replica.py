"""The interface of a pool's member, and how a call to one asks for failover."""

from abc import ABC, abstractmethod

from mmstitch.errors import IncompatibleError, MmstitchError, OverloadedError, UnavailableError

# These are about one replica and not about the request, so another replica may succeed.
REPLICA_ERRORS = (UnavailableError, OverloadedError, IncompatibleError)


class TryNextReplica(Exception):
    """Raised by an attempt on one replica, to make the pool fail over to the next."""

    def __init__(self, cause: MmstitchError) -> None:
        super().__init__(cause)
        self.cause = cause


class Replica(ABC):
    """The gateway's client of one tokenizer, encoder or vLLM server."""

    # Why it cannot serve, or None while it is healthy.
    problem: MmstitchError | None = None
    # What it declared at its last successful check; see `mmstitch.wire.features`.
    features: frozenset[str] = frozenset()

    @abstractmethod
    async def check(self, timeout: float) -> None:
        """Run a health check, which raises if it fails. Once it can serve, clear `problem`."""

    @abstractmethod
    async def close(self) -> None:
        """Close its connections, and end any calls on them."""

    def mark_unhealthy(self, problem: MmstitchError) -> None:
        self.problem = problem
