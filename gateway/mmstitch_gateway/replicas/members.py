"""Who a pool's replicas are: it follows their names in DNS, and has each one checked."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from mmstitch.runtime.supervision import supervised
from mmstitch_gateway.replicas.addresses import resolve
from mmstitch_gateway.replicas.replica import Replica

_R = TypeVar("_R", bound=Replica)

_LOOKUP_PERIOD_SECONDS = 1.0


@dataclass(frozen=True)
class PoolTarget(Generic[_R]):
    """A name from the settings. Each address that it resolves to is one replica."""

    host_port: str
    connect: Callable[[str], _R]  # takes one of those addresses
    path: str = ""  # tells apart servers that share an address, behind a proxy


class Members(Generic[_R]):
    """The replicas behind some names. It is empty until `start`."""

    def __init__(self, targets: Sequence[PoolTarget[_R]], retire_seconds: float) -> None:
        """A replica that has left its name may go on with its calls for `retire_seconds`."""
        self.current: dict[str, _R] = {}  # by address and path
        self._targets = targets
        self._retire_seconds = retire_seconds
        self._addresses: dict[str, set[str]] = {target.host_port: set() for target in targets}
        self._retiring: dict[_R, float] = {}  # with the time by which each is closed
        self._monitors: dict[_R, asyncio.Task[None]] = {}
        self._open_calls: Counter[_R] = Counter()
        self._discovery: asyncio.Task[None] | None = None

    @property
    def unresolved_names(self) -> list[str]:
        return [host_port for host_port, addresses in self._addresses.items() if not addresses]

    async def start(self) -> None:
        """Look the names up, and go on doing so in the background."""
        await self._update()
        self._discovery = supervised("discovery", self._follow_names)

    async def close(self) -> None:
        if self._discovery:
            self._discovery.cancel()
        await asyncio.gather(*map(self._close, list(self._monitors)))

    @contextmanager
    def using(self, replica: _R) -> Iterator[None]:
        """Keeps a replica open if it retires. A stream that outlasts its attempt needs this."""
        self._open_calls[replica] += 1
        try:
            yield
        finally:
            self._open_calls[replica] -= 1
            if not self._open_calls[replica]:
                del self._open_calls[replica]

    async def _follow_names(self) -> None:
        while True:
            await asyncio.sleep(_LOOKUP_PERIOD_SECONDS)
            await self._close_retired()  # first, so that a call just sent to one can begin
            await self._update()

    async def _update(self) -> None:
        for host_port in self._addresses:
            addresses = await resolve(host_port)
            if addresses is not None:  # a failed lookup is no reason to drop replicas
                self._addresses[host_port] = addresses

        listed = set()
        for target in self._targets:
            for address in self._addresses[target.host_port]:
                name = address + target.path
                listed.add(name)
                if name not in self.current:
                    replica = self.current[name] = target.connect(address)
                    self._monitors[replica] = supervised("health check", replica.monitor)
        # A replica leaves its name before it stops, and may still be working for us.
        for name in self.current.keys() - listed:
            self._retiring[self.current.pop(name)] = time.monotonic() + self._retire_seconds

    async def _close_retired(self) -> None:
        for replica, deadline in list(self._retiring.items()):
            if replica not in self._open_calls or time.monotonic() >= deadline:
                del self._retiring[replica]
                await self._close(replica)

    async def _close(self, replica: _R) -> None:
        self._monitors.pop(replica).cancel()
        await replica.close()
