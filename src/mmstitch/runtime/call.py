"""The request that a task is working for."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from mmstitch.errors import PermissionDeniedError
from mmstitch.runtime.budget import Reservation

REQUEST_ID_HEADER = "x-request-id"
NAMESPACE_HEADER = "x-mmstitch-namespace"  # percent-encoded
# A gRPC service sends it back at once, to show that it refuses the fields that it does not know.
STRICT_HEADER = "x-mmstitch-strict"


@dataclass(frozen=True)
class Caller:
    """Who sent a request, as its API key tells: a cache namespace, and whether it is an admin."""

    namespace: str = ""
    is_admin: bool = True

    def require_admin(self, action: str) -> None:
        if not self.is_admin:
            raise PermissionDeniedError(f"{action} needs an admin key (--admin-keys)")


@dataclass(eq=False)
class Call:
    """The state of one request while it is served, over gRPC or HTTP."""

    id: str
    # Its place under --max-open-requests, and its part of --max-open-request-bytes.
    slot: Reservation = field(default_factory=Reservation)
    request_bytes: Reservation = field(default_factory=Reservation)
    received_bytes: int = 0  # in all, whether or not it still holds them
    caller: Caller = field(default_factory=lambda: Caller(is_admin=False))
    arrival: float = field(default_factory=time.monotonic)  # before its body was read
    deadline: float | None = None  # on the monotonic clock
    outcome: str = "ok"  # for metrics and logs: "ok", "cancelled", or an error's reason
    stage_seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def seconds_left(self) -> float | None:
        return None if self.deadline is None else max(0, self.deadline - time.monotonic())


current_call: ContextVar[Call | None] = ContextVar("call", default=None)


@contextmanager
def calling_as(call: Call) -> Iterator[None]:
    """Make `call` the current request within the block."""
    token = current_call.set(call)
    try:
        yield
    finally:
        current_call.reset(token)


def this_call() -> Call:
    """The current request, for code that only runs inside one."""
    call = current_call.get()
    assert call, "outside a request"
    return call
