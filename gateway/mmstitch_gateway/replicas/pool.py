"""The replica pool: who the replicas are, which one gets a call, and who is next if it fails."""

import asyncio
import logging
import math
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from mmstitch.errors import MmstitchError, OverloadedError, UnavailableError
from mmstitch_gateway.metrics import FAILOVERS, PEERS
from mmstitch_gateway.replicas.addresses import resolve
from mmstitch_gateway.replicas.ranking import rank
from mmstitch_gateway.replicas.replica import REPLICA_ERRORS, Replica, TryNextReplica

logger = logging.getLogger(__name__)

_R = TypeVar("_R", bound=Replica)
_T = TypeVar("_T")


@dataclass(frozen=True)
class PoolTarget(Generic[_R]):
    """A name from the settings. Each address that it resolves to is one replica."""

    host_port: str
    connect: Callable[[str], _R]  # takes one of those addresses
    path: str = ""  # tells apart servers that share an address, behind a proxy


@dataclass(frozen=True, kw_only=True)
class PoolPolicy:
    """The ways in which pools of different kinds of replica differ."""

    # Whether an unhealthy replica is the last resort, or gets no call at all.
    tries_unhealthy: bool
    # When every replica fails: whether to raise the last error, or the most informative.
    raises_last_error: bool
    # When all of several replicas are unavailable: the wait before one more round. None: no more.
    retry_seconds: float | None = None
    # How long a replica that has left its name may go on with its calls.
    retire_seconds: float = math.inf


class ReplicaPool(Generic[_R]):
    """The replicas of one service. It is empty until the first `check`.

    A call has a key, such as an image's hash. The replica that ranks first for that key owns it,
    so the same key meets the same cache, whichever gateway it came through.
    """

    def __init__(self, service: str, targets: Sequence[PoolTarget[_R]], policy: PoolPolicy) -> None:
        """`service` names the replicas in messages, and is the `peer` label of their metrics."""
        self._service = service
        self._targets = targets
        self._policy = policy
        self._addresses: dict[str, set[str]] = {target.host_port: set() for target in targets}
        self._members: dict[str, _R] = {}  # by address and path
        self._retiring: dict[_R, float] = {}  # with the time by which each is closed
        self._open_calls: Counter[_R] = Counter()
        self._failovers = FAILOVERS.labels(service)

    @property
    def healthy(self) -> list[_R]:
        return [replica for replica in self._members.values() if not replica.problem]

    async def close(self) -> None:
        replicas = [*self._members.values(), *self._retiring]
        await asyncio.gather(*(replica.close() for replica in replicas))

    async def check(self, timeout: float) -> None:
        """Resolve the names again, and check each replica. Raises unless one is healthy."""

        async def check_one(replica: _R) -> None:
            try:
                await replica.check(timeout)
            except MmstitchError as error:
                replica.mark_unhealthy(error)

        await self._update_members()
        await self._close_retired()
        await asyncio.gather(*map(check_one, self._members.values()))
        PEERS.labels(self._service).set(len(self.healthy))
        if not self.healthy:
            raise self._why_none_is_healthy()

    async def ask_owner(
        self, key: str, call: Callable[[_R], Awaitable[_T]], *, spill: bool = True
    ) -> _T:
        """`with_failover`, for a call that talks to nothing but the replica.

        With `spill`, an overloaded replica is passed over too. Without, its refusal is raised.
        """

        async def attempt(replica: _R) -> _T:
            try:
                return await call(replica)
            except REPLICA_ERRORS as error:
                if isinstance(error, OverloadedError) and not spill:
                    raise
                raise TryNextReplica(error) from None

        return await self.with_failover(key, attempt)

    async def ask_any(self, call: Callable[[_R], Awaitable[_T]]) -> _T:
        """`ask_owner` with a random key, for a call that no replica has anything cached for."""
        return await self.ask_owner(secrets.token_hex(8), call)

    async def with_failover(
        self,
        key: str,
        attempt: Callable[[_R], Awaitable[_T]],
        *,
        prefer: Callable[[_R], bool] | None = None,
    ) -> _T:
        """Run `attempt` on the key's owner, and on the next each time it raises TryNextReplica.

        Replicas that `prefer` accepts are tried first.

        This is by hand because gRPC's retries cover neither large requests nor streams that have
        begun, and its balancers know nothing of a key's owner.
        """
        try:
            return await self._try_in_order(key, attempt, prefer)
        except UnavailableError:
            if self._policy.retry_seconds is None or len(self._members) < 2:
                raise
        await asyncio.sleep(self._policy.retry_seconds)
        return await self._try_in_order(key, attempt, prefer)

    async def ask_all(
        self, call: Callable[[_R], Awaitable[_T]]
    ) -> tuple[list[_T], dict[str, MmstitchError]]:
        """Every replica's answer, and the failures by address. A name with no address is one."""
        answers: list[_T] = []
        failures = self._unresolved()

        async def ask(address: str, replica: _R) -> None:
            try:
                with self.using(replica):
                    answers.append(await call(replica))
            except MmstitchError as error:
                failures[address] = error

        await asyncio.gather(*(ask(address, replica) for address, replica in self._members.items()))
        return answers, failures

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

    async def _try_in_order(
        self,
        key: str,
        attempt: Callable[[_R], Awaitable[_T]],
        prefer: Callable[[_R], bool] | None,
    ) -> _T:
        failures: list[MmstitchError] = []
        for address in self._ranked(key, prefer):
            replica = self._members.get(address)
            if replica is None:  # it left during an earlier attempt
                continue
            if failures:
                self._failovers.inc()
            try:
                with self.using(replica):
                    return await attempt(replica)
            except TryNextReplica as failure:
                logger.debug("%s did not take %s: %s", address, key, failure.cause)
                failures.append(failure.cause)
        if self._policy.raises_last_error:
            raise failures[-1]
        raise _most_informative(failures)

    def _ranked(self, key: str, prefer: Callable[[_R], bool] | None) -> list[str]:
        """The addresses to try, in order. Raises if there is none."""
        members = self._members
        addresses = rank(key, members)
        if prefer:
            addresses.sort(key=lambda address: not prefer(members[address]))
        ranked = [address for address in addresses if not members[address].problem]
        if self._policy.tries_unhealthy:  # last, because one that failed its check may hang
            ranked += [address for address in addresses if members[address].problem]
        if not ranked:
            raise self._why_none_is_healthy()
        return ranked

    def _why_none_is_healthy(self) -> MmstitchError:
        problems = list(self._unresolved().values())
        problems += [replica.problem for replica in self._members.values() if replica.problem]
        if not problems:
            return UnavailableError(f"no address for the {self._service}")
        problem = _most_informative(problems)
        return type(problem)(*problem.args)  # raising the stored one would pile up tracebacks

    def _unresolved(self) -> dict[str, MmstitchError]:
        return {
            host_port: UnavailableError(f"no address for the {self._service} {host_port}")
            for host_port, addresses in self._addresses.items()
            if not addresses
        }

    async def _update_members(self) -> None:
        for host_port in self._addresses:
            addresses = await resolve(host_port)
            if addresses is not None:  # a failed lookup is no reason to drop replicas
                self._addresses[host_port] = addresses

        current = set()
        for target in self._targets:
            for address in self._addresses[target.host_port]:
                name = address + target.path
                current.add(name)
                if name not in self._members:
                    self._members[name] = target.connect(address)
        # A replica leaves its name before it stops, and may still be working for us.
        for name in self._members.keys() - current:
            replica = self._members.pop(name)
            self._retiring[replica] = time.monotonic() + self._policy.retire_seconds

    async def _close_retired(self) -> None:
        for replica, deadline in list(self._retiring.items()):
            if replica not in self._open_calls or time.monotonic() >= deadline:
                del self._retiring[replica]
                await replica.close()


def _most_informative(errors: Sequence[MmstitchError]) -> MmstitchError:
    """The first error from a replica that answered, which says more than "unavailable" does."""
    answered = (error for error in errors if not isinstance(error, UnavailableError))
    return next(answered, errors[0])
