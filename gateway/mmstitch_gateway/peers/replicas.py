"""A service's replicas: who they are, and who is next when one fails."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, Protocol, TypeVar

from mmstitch.errors import IncompatibleError, MmstitchError, OverloadedError, UnavailableError
from mmstitch.runtime.rpc.channels import RECONNECT_SECONDS
from mmstitch_gateway.metrics import FAILOVERS, PEERS
from mmstitch_gateway.peers.addresses import Addresses
from mmstitch_gateway.peers.ranking import rank

logger = logging.getLogger(__name__)

_RETIRE_SECONDS = 300


class Peer(Protocol):
    async def close(self, grace: float | None = None) -> None: ...


_P = TypeVar("_P", bound=Peer)
_T = TypeVar("_T")


class Replicas(Generic[_P]):
    def __init__(
        self, service: str, targets: Sequence[str], connect: Callable[[str, str], _P]
    ) -> None:
        """`connect` takes an address, and the target that stands for it."""
        self._service, self._connect = service, connect
        self._addresses = Addresses(targets)
        self._peers: dict[str, _P] = {}
        self._failing: set[str] = set()
        self._retiring: set[asyncio.Task[None]] = set()
        self._failovers = FAILOVERS.labels(service)

    async def close(self) -> None:
        for task in self._retiring:
            task.cancel()
        await asyncio.gather(*(peer.close() for peer in self._peers.values()))

    async def check(self, call: Callable[[_P], Awaitable[_T]]) -> list[_T]:
        """Look the replicas up anew, and ask each. Raises unless one of them answers."""
        await self._refresh()
        answers, failures = await self.ask_all(call)
        self._failing = set(failures)
        PEERS.labels(self._service).set(len(answers))
        if not answers:
            raise self._most_telling(list(failures.values()))
        return answers

    async def ask_owner(
        self, key: str, call: Callable[[_P], Awaitable[_T]], *, spill: bool = True
    ) -> _T:
        """Go down a key's ranking until a replica serves. With `spill`, past a full one too.

        gRPC's own retries cover neither large requests nor streams that have begun.
        """
        try:
            return await self._go_down(key, call, spill)
        except UnavailableError:
            if len(self._peers) < 2:
                raise
        # In a rolling restart, one may be back while our channel to it still waits to redial.
        await asyncio.sleep(1.5 * RECONNECT_SECONDS)
        return await self._go_down(key, call, spill)

    async def ask_all(
        self, call: Callable[[_P], Awaitable[_T]]
    ) -> tuple[list[_T], dict[str, MmstitchError]]:
        """The answers, and by address the failures. A name with no address is a failure too."""
        answers: list[_T] = []
        failures: dict[str, MmstitchError] = {
            target: UnavailableError(f"no address for the {self._service} {target}")
            for target, addresses in self._addresses.by_target.items()
            if not addresses
        }

        async def ask(address: str, peer: _P) -> None:
            try:
                answers.append(await call(peer))
            except MmstitchError as error:
                failures[address] = error

        await asyncio.gather(*(ask(*item) for item in self._peers.items()))
        return answers, failures

    async def _go_down(self, key: str, call: Callable[[_P], Awaitable[_T]], spill: bool) -> _T:
        failures: list[MmstitchError] = []
        # One that failed its last check may be hanging, so it is asked last.
        for address in sorted(rank(key, self._peers), key=self._failing.__contains__):
            try:
                if peer := self._peers.get(address):
                    self._failovers.inc(bool(failures))
                    return await call(peer)
            except (UnavailableError, OverloadedError, IncompatibleError) as error:
                if isinstance(error, OverloadedError) and not spill:
                    raise
                logger.debug("%s did not take %s: %s", address, key, error)
                failures.append(error)
        raise self._most_telling(failures)

    def _most_telling(self, failures: Sequence[MmstitchError]) -> MmstitchError:
        if not failures:
            targets = ", ".join(self._addresses.by_target)
            return UnavailableError(f"no address for the {self._service} {targets}")
        return min(failures, key=lambda error: isinstance(error, UnavailableError))

    async def _refresh(self) -> None:
        await self._addresses.refresh()
        current = {a: target for target, all_ in self._addresses.by_target.items() for a in all_}
        for address in current.keys() - self._peers.keys():
            self._peers[address] = self._connect(address, current[address])
        for address in self._peers.keys() - current.keys():
            # A replica leaves the name before it stops, and may still be working for us.
            task = asyncio.create_task(self._peers.pop(address).close(_RETIRE_SECONDS))
            self._retiring.add(task)
            task.add_done_callback(self._retiring.discard)
