"""Runs blocking Redis operations for an event loop: on threads, by a deadline, behind a breaker."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from redis import exceptions

from mmstitch.cache.breaker import Breaker
from mmstitch.cache.entry import CorruptEntryError
from mmstitch.cache.keys import AliasKey, Key
from mmstitch.cache.redis.clients import MAX_CONNECTIONS, RedisClient
from mmstitch.cache.redis.transfer import Deadline
from mmstitch.cache.tier import TierError, transfer_seconds

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
_AnyKey = Key | AliasKey | None  # None for an operation on no key

_CONCURRENT_COMMANDS = 32
_CONCURRENT_TRANSFERS = 8  # more would only share the link, and all end later
_SLOW_ENTRIES_TO_TRIP = 3  # in a row: then it is the link that is slow, and not one entry
_TIMEOUTS = (TimeoutError, exceptions.TimeoutError)


class RedisExecutor:
    """A thread pool for Redis operations, with timeouts and a circuit breaker.

    It turns each failure into a TierError, and decides whether that trips the breaker.
    """

    def __init__(
        self, client: RedisClient, timeout_seconds: float, on_failure: Callable[[], None]
    ) -> None:
        """`on_failure` is called for each operation that fails, or that the breaker skips."""
        self._client = client
        self._timeout_seconds = timeout_seconds
        self._on_failure = on_failure
        # There are more threads than slots, because one may outlast the call that gave up on it.
        self._threads = ThreadPoolExecutor(MAX_CONNECTIONS, "redis")
        self._command_slots = asyncio.Semaphore(_CONCURRENT_COMMANDS)
        self._transfer_slots = asyncio.Semaphore(_CONCURRENT_TRANSFERS)
        self._breaker = Breaker()
        self._slow_entries: defaultdict[str, set[Key]] = defaultdict(set)  # in a row, by server
        self.errors = 0

    async def close(self) -> None:
        await self._breaker.close()
        self._threads.shutdown(wait=False)
        await asyncio.to_thread(self._client.close)

    async def command(self, key: _AnyKey, work: Callable[[], _T]) -> _T:
        """Run a small operation. If it times out, the server counts as hung."""
        async with self._command_slots:
            server = self._available_server(key)
            try:
                return await self._on_thread(work, self._timeout_seconds)
            except Exception as error:  # redis-py's cluster errors share no base class
                raise self._failure(error, key, server, trips=not _is_refusal(error)) from None

    async def transfer(self, key: Key, size: int, work: Callable[[Deadline], _T]) -> _T:
        """Run an operation that moves `size` bytes. If it times out, it fails alone."""
        async with self._transfer_slots:
            server = self._available_server(key)
            deadline = Deadline(transfer_seconds(self._timeout_seconds, size))
            try:
                result = await self._on_thread(lambda: work(deadline), deadline.seconds)
            except _TIMEOUTS as error:
                trips = self._note_slow_entry(server, key)
                raise self._failure(error, key, server, trips=trips) from None
            except Exception as error:
                raise self._failure(error, key, server, trips=not _is_refusal(error)) from None
            finally:
                deadline.expire()
            self._slow_entries[server].clear()
            return result

    def _note_slow_entry(self, server: str, key: Key) -> bool:
        """Returns whether the server now counts as slow. An entry that is retried counts once."""
        slow = self._slow_entries[server]
        slow.add(key)
        if len(slow) < _SLOW_ENTRIES_TO_TRIP:
            return False
        slow.clear()
        return True

    async def _on_thread(self, work: Callable[[], _T], seconds: float) -> _T:
        async with asyncio.timeout(seconds):
            return await asyncio.wrap_future(self._threads.submit(work))

    def _available_server(self, key: _AnyKey) -> str:
        """The name of the key's server. Raises TierError if its circuit is open.

        Each node of a cluster has a circuit of its own.
        """
        node = self._client.node_name(str(key)) if key else None
        server = f"the Redis node {node}" if node else "Redis"
        if cause := self._breaker.cause(server):
            self._on_failure()
            raise TierError(f"Redis is unavailable: {cause}")
        return server

    def _failure(self, error: Exception, key: _AnyKey, server: str, trips: bool) -> Exception:
        """Count and log a failure. Returns the error to raise."""
        if isinstance(error, CorruptEntryError):
            return error
        if is_wrong_type(error):
            return CorruptEntryError("it is not a hash")
        self.errors += 1
        self._on_failure()
        cause = _describe(error)
        if trips:
            self._breaker.trip(server, cause, lambda: self._probe(key))
        else:
            logger.warning("a Redis operation failed for %s: %s", key or "no key", cause)
        return TierError(f"Redis failed: {cause}")

    async def _probe(self, key: _AnyKey) -> None:
        def ask() -> object:
            commands = self._client.commands
            return commands.exists(str(key)) if key else commands.ping()

        await self._on_thread(ask, self._timeout_seconds)


def is_wrong_type(error: Exception) -> bool:
    """Whether a key holds something other than a hash."""
    return "WRONGTYPE" in str(error)


def _is_refusal(error: Exception) -> bool:
    """Whether the server answered with an error, as when full or read-only. It still reads."""
    is_reply = isinstance(error, exceptions.ResponseError)
    return is_reply and not isinstance(error, exceptions.ClusterError)


def _describe(error: Exception) -> str:
    if isinstance(error, _TIMEOUTS):
        return "no answer in time (--redis-timeout-seconds)"
    # A pipeline's message quotes the command, with its values, before the cause.
    _, _, cause = str(error).rpartition("caused error: ")
    return f"{type(error).__name__}: {cause[:200]}"
