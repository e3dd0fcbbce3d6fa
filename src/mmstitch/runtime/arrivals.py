"""The requests whose bodies are still arriving.

They hold only the bytes that have come. When room is short, those that have stalled give way, so a
caller that announces a body and sends none takes nothing from the others.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from mmstitch.errors import InvalidRequestError, OverloadedError
from mmstitch.runtime.call import Call

# An upload has stalled once it is this far behind the slowest rate that an honest one has.
_STALLED_SECONDS = 2
_SLOWEST_BYTES_PER_SECOND = 32_000


class Arrival:
    """One body on its way in."""

    def __init__(self, call: Call, timeout: asyncio.Timeout, is_opaque: bool) -> None:
        self.call = call
        self.is_opaque = is_opaque  # its bytes are counted only once all have come
        self.was_dropped = False
        # The time up to which its bytes have kept the slowest rate. A trickle barely moves it.
        self.on_pace_until = time.monotonic()
        self._timeout = timeout

    def add(self, count: int) -> None:
        """Hold bytes that have come, or raise OverloadedError."""
        earned = count / _SLOWEST_BYTES_PER_SECOND
        self.on_pace_until = min(time.monotonic(), self.on_pace_until + earned)
        self.call.received_bytes += count
        self.call.request_bytes.grow(count)

    def drop(self) -> None:
        """Release its bytes now, and have its request refused."""
        self.was_dropped = True
        self.call.request_bytes.release()
        if not self._timeout.expired():
            self._timeout.reschedule(0)


class Arrivals:
    """A bounded set of arriving bodies. When it is full, a newcomer takes another's place."""

    def __init__(self, capacity: int, timeout_seconds: float) -> None:
        self._capacity = capacity
        self._timeout_seconds = timeout_seconds
        self._arriving: set[Arrival] = set()

    @asynccontextmanager
    async def receiving(self, call: Call, is_opaque: bool) -> AsyncIterator[Arrival]:
        """Read a body within the block, which is interrupted if it takes too long or is dropped."""
        if len(self._arriving) >= self._capacity:
            self._drop(self._least_deserving())
        timeout = asyncio.timeout(self._timeout_seconds)
        arrival = Arrival(call, timeout, is_opaque)
        try:
            async with timeout:
                self._arriving.add(arrival)
                yield arrival
        except TimeoutError:
            if arrival.was_dropped:
                raise OverloadedError(
                    "busy: the request is still arriving, and others need its room"
                ) from None
            raise InvalidRequestError(
                f"the request took over {self._timeout_seconds:g} seconds to arrive "
                "(--transfer-timeout-seconds)"
            ) from None
        finally:
            self._arriving.discard(arrival)

    def drop_stalled(self) -> None:
        """Drop each upload that holds bytes, and has stalled."""
        cutoff = time.monotonic() - _STALLED_SECONDS
        for arrival in list(self._arriving):
            if arrival.call.request_bytes.amount and arrival.on_pace_until < cutoff:
                self._drop(arrival)

    def drop_opaque(self, older_than_seconds: float) -> None:
        """Drop the opaque arrivals of the namespace that has the most of them."""
        cutoff = time.monotonic() - older_than_seconds
        by_namespace: defaultdict[str, list[Arrival]] = defaultdict(list)
        for arrival in self._arriving:
            if arrival.is_opaque and arrival.on_pace_until < cutoff:
                by_namespace[arrival.call.caller.namespace].append(arrival)
        for arrival in max(by_namespace.values(), key=len, default=[]):
            self._drop(arrival)

    def _least_deserving(self) -> Arrival:
        """The one that is furthest behind, in the namespace that has the most."""
        counts = Counter(arrival.call.caller.namespace for arrival in self._arriving)
        return min(
            self._arriving,
            key=lambda arrival: (-counts[arrival.call.caller.namespace], arrival.on_pace_until),
        )

    def _drop(self, arrival: Arrival) -> None:
        self._arriving.remove(arrival)
        arrival.drop()
