"""The replica pool: which replica gets a call, and who is next if it fails."""

import asyncio
import logging
import math
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from mmstitch.errors import MmstitchError, OverloadedError, UnavailableError
from mmstitch.runtime.call import Call, this_call
from mmstitch_gateway.metrics import FAILOVERS, PEERS
from mmstitch_gateway.replicas.members import Members, PoolTarget
from mmstitch_gateway.replicas.ranking import rank
from mmstitch_gateway.replicas.replica import (
    REPLICA_ERRORS,
    Replica,
    ReplicaDiedError,
    TryNextReplica,
    UncheckedError,
)

logger = logging.getLogger(__name__)

_R = TypeVar("_R", bound=Replica)
_T = TypeVar("_T")

# Once so many replicas have died under one request, the request may be what ends them.
MAX_DEATHS = 2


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
    """The replicas of one service. Start and close its `members`.

    A call has a key, such as an image's hash. The replica that ranks first for that key owns it,
    so the same key meets the same cache, whichever gateway it came through.
    """

    def __init__(self, service: str, targets: Sequence[PoolTarget[_R]], policy: PoolPolicy) -> None:
        """`service` names the replicas in messages, and is the `peer` label of their metrics."""
        self.members = Members(targets, policy.retire_seconds)
        self._service = service
        self._policy = policy
        self._died_under: WeakKeyDictionary[Call, set[_R]] = WeakKeyDictionary()
        self._failovers = FAILOVERS.labels(service)
        PEERS.labels(service).set_function(lambda: len(self.healthy))

    @property
    def healthy(self) -> list[_R]:
        replicas = list(self.members.current.values())  # a copy, for the metrics' thread
        return [replica for replica in replicas if not replica.problem]

    @property
    def is_checked(self) -> bool:
        """Whether every replica's first check has ended."""
        problems = (replica.problem for replica in self.members.current.values())
        return not any(isinstance(problem, UncheckedError) for problem in problems)

    def require_healthy(self) -> None:
        """Raises unless a replica is healthy, with the most informative of their problems."""
        if not self.healthy:
            raise self._why_none_is_healthy()

    def owner_of(self, key: str, prefer: Callable[[_R], bool]) -> _R | None:
        """The replica that a call with this key would try first."""
        ranked = self._ranked(key, prefer)
        return self.members.current[ranked[0]] if ranked else None

    async def ask_owner(
        self,
        key: str,
        call: Callable[[_R], Awaitable[_T]],
        *,
        spill: bool = True,
        prefer: Callable[[_R], bool] | None = None,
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

        return await self.with_failover(key, attempt, prefer=prefer)

    async def ask_any(
        self, call: Callable[[_R], Awaitable[_T]], *, prefer: Callable[[_R], bool] | None = None
    ) -> _T:
        """`ask_owner` with a random key, for a call that no replica has anything cached for."""
        return await self.ask_owner(secrets.token_hex(8), call, prefer=prefer)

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
            if self._policy.retry_seconds is None or len(self.members.current) < 2:
                raise
            self._stop_after_deaths()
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
                with self.members.using(replica):
                    answers.append(await call(replica))
            except MmstitchError as error:
                failures[address] = error

        await asyncio.gather(*(ask(*member) for member in self.members.current.items()))
        return answers, failures

    async def _try_in_order(
        self,
        key: str,
        attempt: Callable[[_R], Awaitable[_T]],
        prefer: Callable[[_R], bool] | None,
    ) -> _T:
        failures: list[MmstitchError] = []
        tried: set[str] = set()
        ruled_out: set[str] = set()
        # Ranked anew each time: an attempt can take long, and replicas come and go meanwhile.
        while left := [a for a in self._ranked(key, prefer) if a not in ruled_out]:
            self._stop_after_deaths()
            untried = [address for address in left if address not in tried]
            address = untried[0] if untried else left[0]  # second tries come last
            replica = self.members.current[address]
            if failures:
                self._failovers.inc()
            try:
                with self.members.using(replica):
                    return await attempt(replica)
            except TryNextReplica as failure:
                logger.debug("%s did not take %s: %s", address, key, failure.cause)
                is_second_try = address in tried
                # A second "unavailable" must not hide another replica's error, such as "busy".
                if not (is_second_try and isinstance(failure.cause, UnavailableError)):
                    failures.append(failure.cause)
                if is_second_try or not failure.may_try_again:
                    ruled_out.add(address)
                tried.add(address)
                if isinstance(failure.cause, ReplicaDiedError):
                    self._died_under.setdefault(this_call(), set()).add(replica)
        if not failures:
            raise self._why_none_is_healthy()
        if self._policy.raises_last_error:
            raise failures[-1]
        raise _most_informative(failures)

    def _stop_after_deaths(self) -> None:
        dead = self._died_under.get(this_call(), ())
        if len(dead) >= MAX_DEATHS:
            names = " and ".join(sorted(replica.name for replica in dead))
            raise UnavailableError(f"{names} died under this request, so it goes to no other")

    def _ranked(self, key: str, prefer: Callable[[_R], bool] | None) -> list[str]:
        """The addresses to try, in order."""
        members = self.members.current
        addresses = rank(key, members)
        if prefer:
            addresses.sort(key=lambda address: not prefer(members[address]))
        ranked = [address for address in addresses if not members[address].problem]
        if self._policy.tries_unhealthy:  # it may have come back since its last check
            ranked += [address for address in addresses if members[address].problem]
        return ranked

    def _why_none_is_healthy(self) -> MmstitchError:
        problems = list(self._unresolved().values())
        problems += [
            replica.problem for replica in self.members.current.values() if replica.problem
        ]
        if not problems:
            return UnavailableError(f"no address for the {self._service}")
        problem = _most_informative(problems)
        return type(problem)(*problem.args)  # raising the stored one would pile up tracebacks

    def _unresolved(self) -> dict[str, MmstitchError]:
        return {
            host_port: UnavailableError(f"no address for the {self._service} {host_port}")
            for host_port in self.members.unresolved_names
        }


def _most_informative(errors: Sequence[MmstitchError]) -> MmstitchError:
    """The first error from a replica that answered, which says more than "unavailable" does."""
    answered = (error for error in errors if not isinstance(error, UnavailableError))
    return next(answered, errors[0])
