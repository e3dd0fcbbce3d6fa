"""The Redis tier. An entry is one hash, so that eviction takes all of it or none."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from mmstitch import entry as entries
from mmstitch.entry import CorruptEntryError, Entry, Key
from mmstitch.errors import MmstitchError, SetupError
from mmstitch.layout import Size

logger = logging.getLogger(__name__)

_CONNECTIONS = 32
_REST_SECONDS = 2.0


class StoreError(MmstitchError):
    """Redis did not do as asked. This may cost speed, never a request."""


class RedisStore:
    def __init__(self, url: str, timeout_seconds: float, ttl_seconds: int) -> None:
        try:
            pool = BlockingConnectionPool.from_url(
                url,
                max_connections=_CONNECTIONS,
                timeout=None,
                socket_timeout=None,  # `_talking` bounds the whole operation
                socket_connect_timeout=timeout_seconds,
                socket_keepalive=True,
                # One retry replaces a pooled connection that a restart has closed.
                retry=Retry(NoBackoff(), 1),
                protocol=2,
            )
        except ValueError as error:
            raise SetupError(f"--redis-url: {error}") from None
        self._redis = Redis.from_pool(pool)
        self._timeout, self._ttl = timeout_seconds, ttl_seconds
        self._resting_until = 0.0

    async def close(self) -> None:
        await self._redis.aclose()

    async def get(self, key: Key) -> Entry | None:
        """Reading an entry also renews its life."""
        async with self._talking(), self._redis.pipeline(transaction=False) as pipe:
            pipe.hgetall(str(key))
            pipe.expire(str(key), self._ttl)
            fields, _ = await pipe.execute()
        return await asyncio.to_thread(entries.unpack, key, fields) if fields else None

    async def size(self, key: Key) -> Size | None:
        """The size of an entry's image, from its header alone."""
        async with self._talking(), self._redis.pipeline(transaction=False) as pipe:
            pipe.hget(str(key), entries.HEADER_FIELD)
            (field,) = await pipe.execute()
        return Size(*entries.parse_header(key, field).image_size) if field else None

    async def put(self, key: Key, entry: Entry) -> None:
        fields = await asyncio.to_thread(entries.pack, entry)
        async with self._talking(), self._redis.pipeline(transaction=True) as pipe:
            pipe.unlink(str(key))
            pipe.hset(str(key), mapping=fields)  # type: ignore[arg-type]
            pipe.expire(str(key), self._ttl)
            await pipe.execute()

    @asynccontextmanager
    async def _talking(self) -> AsyncIterator[None]:
        """After a failure Redis is left alone for a while, so that few requests wait for it."""
        if time.monotonic() < self._resting_until:
            raise StoreError("Redis failed a moment ago")
        try:
            async with asyncio.timeout(self._timeout):
                yield
        except exceptions.ResponseError as error:
            if "WRONGTYPE" in str(error):
                raise CorruptEntryError("it is not a hash") from None
            logger.warning("Redis refused a command: %s", type(error).__name__)
            raise StoreError(type(error).__name__) from None
        except (exceptions.RedisError, OSError) as error:
            logger.warning("Redis is unavailable, going on without it: %r", error)
            self._resting_until = time.monotonic() + _REST_SECONDS
            raise StoreError(repr(error)) from None
