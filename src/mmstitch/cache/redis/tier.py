"""The Redis tier. An entry is one hash, so that eviction takes all of it or none."""

import asyncio
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from mmstitch.cache.coalescing import Coalescer
from mmstitch.cache.entry import CorruptEntryError, Entry, EntryHeader
from mmstitch.cache.header import start_checksum
from mmstitch.cache.keys import AliasKey, Key
from mmstitch.cache.redis import fields, transfer
from mmstitch.cache.redis.clients import RedisClient, connect
from mmstitch.cache.redis.executor import RedisExecutor, is_wrong_type
from mmstitch.cache.redis.fields import CHECKSUM_FIELD, CHUNK_BYTES, HEADER_FIELD, chunk_field
from mmstitch.cache.tier import Tier, Ttl, Usage
from mmstitch.memory.arena import Allocate, allocate_on_heap
from mmstitch.settings import RedisSettings

_Command = tuple[Any, ...]

_ALIAS_FIELD = "sha256"
_SMALL_ENTRY_BYTES = 2**15  # a batch of these is still a small command


class _HeaderRead(NamedTuple):
    key: Key
    renew: bool


class RedisTier(Tier):
    """The cache tier in Redis, which all encoders and vLLM's connectors share."""

    def __init__(
        self,
        client: RedisClient,
        timeout_seconds: float,
        ttl: Ttl | None = None,
        on_failure: Callable[[], None] = lambda: None,
    ) -> None:
        """Without `ttl` it neither sets nor renews TTLs."""
        self._client = client
        self._ttl = ttl
        self._executor = RedisExecutor(client, timeout_seconds, on_failure)
        self._headers = Coalescer(self._read_headers)
        self._usages = Coalescer(self._read_usages)
        self._small_writes = Coalescer(self._write_small)

    @property
    def errors(self) -> int:
        return self._executor.errors

    async def close(self) -> None:
        await self._executor.close()

    async def get(self, key: Key, allocate: Allocate = allocate_on_heap) -> Entry | None:
        """The whole entry, checked against its checksum. Reading it also renews its TTL."""
        first_fields = ("HMGET", str(key), HEADER_FIELD, CHECKSUM_FIELD, chunk_field(0))
        replies = await self._run(key, first_fields, ("HLEN", str(key)), *self._renewal(key))
        header_field, checksum, first_chunk = replies[0]
        field_count = replies[1]
        if header_field is None and checksum is None:
            return None
        try:
            header = fields.parse_header(key, header_field, field_count)
            data = allocate(header.embedding.byte_count)
            computed = await self._read_values(key, data, header_field, first_chunk or b"")
            if computed != checksum:
                raise CorruptEntryError("its checksum does not match")
        except CorruptEntryError:
            # The read takes several commands. Between them, an entry may be evicted or replaced.
            (checksum_now,) = await self._run(key, ("HGET", str(key), CHECKSUM_FIELD))
            if checksum_now != checksum:
                return None
            raise
        return Entry(header, data)

    async def header(self, key: Key, *, renew: bool = False) -> EntryHeader | None:
        """The header, if all of the entry's fields are there. Their checksum is not checked."""
        return await self._headers.ask(self._client.node_name(str(key)), _HeaderRead(key, renew))

    async def put(self, key: Key, entry: Entry) -> None:
        if len(entry.data) <= _SMALL_ENTRY_BYTES:
            # A cluster's transaction takes the keys of one slot only.
            group = key if self._client.is_cluster else None
            await self._small_writes.ask(group, (key, entry))
            return
        commands = await asyncio.to_thread(self._write_commands, key, entry)
        if len(entry.data) <= CHUNK_BYTES:
            await self._run(key, *commands, atomic=True)
            return

        def send(deadline: transfer.Deadline) -> None:
            transfer.write_transaction(self._client.server_of(str(key)), commands, deadline)

        await self._executor.transfer(key, len(entry.data), send)

    async def remove(self, key: Key) -> bool:
        (removed,) = await self._run(key, ("UNLINK", str(key)))
        return bool(removed)

    async def get_alias(self, key: AliasKey) -> str | None:
        try:
            value, *_ = await self._run(key, ("HGET", str(key), _ALIAS_FIELD), *self._renewal(key))
        except CorruptEntryError:
            return None
        is_hash = value and re.fullmatch(rb"[0-9a-f]{64}", value)
        return value.decode() if is_hash else None

    async def put_alias(self, key: AliasKey, sha256: str) -> None:
        write = ("HSET", str(key), _ALIAS_FIELD, sha256)
        await self._run(key, ("UNLINK", str(key)), write, *self._renewal(key), atomic=True)

    async def usage(self, key: Key | None = None) -> Usage:
        if key is None:
            return await self._usage(None)
        return await self._usages.ask(self._client.node_name(str(key)), key)

    def footprint(self, data_bytes: int) -> int:
        return fields.redis_bytes(data_bytes)

    async def _read_headers(self, reads: Sequence[_HeaderRead]) -> list[EntryHeader | None]:
        """In one round trip. The keys are on one server."""
        keys = [read.key for read in reads]
        commands: list[_Command] = []
        for key in keys:
            commands += [("HGET", str(key), HEADER_FIELD), ("HLEN", str(key))]
        for read in reads:
            if read.renew:
                commands += self._renewal(read.key)

        def ask() -> list[Any]:
            replies = self._pipeline(commands, atomic=False)[: 2 * len(keys)]
            for reply in replies:
                if isinstance(reply, Exception) and not is_wrong_type(reply):
                    raise reply
            return replies

        replies = await self._executor.command(keys[0], ask)
        return list(map(_header_or_none, keys, replies[::2], replies[1::2]))

    async def _write_small(self, entries: Sequence[tuple[Key, Entry]]) -> list[None]:
        """In one transaction."""
        commands = chain.from_iterable(self._write_commands(*entry) for entry in entries)
        first_key, _ = entries[0]
        await self._run(first_key, *commands, atomic=True)
        return [None] * len(entries)

    def _write_commands(self, key: Key, entry: Entry) -> list[_Command]:
        write = ("HSET", str(key), *chain.from_iterable(fields.pack(entry).items()))
        return [("UNLINK", str(key)), write, *self._renewal(key)]

    async def _read_usages(self, keys: Sequence[Key]) -> list[Usage]:
        """The keys are on one server."""
        return [await self._usage(keys[0])] * len(keys)

    async def _usage(self, key: Key | None) -> Usage:
        def ask() -> list[dict[str, Any]]:
            if key:
                return [self._client.server_of(str(key)).info("memory")]
            return [server.info() for server in self._client.primaries()]

        infos = await self._executor.command(key, ask)
        limits = [info.get("maxmemory", 0) for info in infos]
        return Usage(
            entries=sum(map(_key_count, infos)),
            used_bytes=sum(info["used_memory"] for info in infos),
            limit_bytes=sum(limits) if all(limits) else 0,
            eviction_policy=infos[0].get("maxmemory_policy", ""),
            evictions=sum(info.get("evicted_keys", 0) for info in infos),
        )

    async def _read_values(
        self, key: Key, data: memoryview, header_field: bytes, first_chunk: bytes
    ) -> bytes:
        """Fill `data`, and return the entry's checksum. The first chunk came with the header."""
        size = len(data)
        if len(first_chunk) != min(size, CHUNK_BYTES):
            raise CorruptEntryError("its length does not match its shape")
        data[:CHUNK_BYTES] = first_chunk
        checksum = start_checksum(header_field)
        checksum.update(first_chunk)

        other_chunks = fields.split_chunks(data)[1:]
        buffers = {chunk_field(index): chunk for index, chunk in enumerate(other_chunks, start=1)}

        def receive(deadline: transfer.Deadline) -> None:
            server = self._client.server_of(str(key))
            transfer.read_chunks(server, str(key), buffers, checksum, deadline)

        if buffers:
            await self._executor.transfer(key, size, receive)
        return checksum.hexdigest().encode()

    def _renewal(self, key: Key | AliasKey) -> list[_Command]:
        return [("EXPIRE", str(key), self._ttl(key))] if self._ttl else []

    async def _run(
        self, key: Key | AliasKey, *commands: _Command, atomic: bool = False
    ) -> list[Any]:
        """The replies to some small commands for the server of `key`, in one round trip."""
        return await self._executor.command(key, partial(self._execute, commands, atomic))

    def _execute(self, commands: tuple[_Command, ...], atomic: bool) -> list[Any]:
        replies = self._pipeline(commands, atomic)
        for (name, *_), reply in zip(commands, replies, strict=True):
            # A Redis that takes no writes cannot renew an entry, but has still read it.
            if isinstance(reply, Exception) and (atomic or name != "EXPIRE"):
                raise reply
        return replies

    def _pipeline(self, commands: Sequence[_Command], atomic: bool) -> list[Any]:
        """Each command's reply, or its error."""
        with self._client.commands.pipeline(transaction=atomic) as pipeline:
            for command in commands:
                pipeline.execute_command(*command)
            return list(pipeline.execute(raise_on_error=False))


def open_redis(
    settings: RedisSettings,
    ttl: Ttl | None = None,
    on_failure: Callable[[], None] = lambda: None,
) -> RedisTier | None:
    """The tier that the settings name, if they name one. It opens no connection yet."""
    if not settings.redis_url:
        return None
    password = settings.redis_password.get_secret_value() if settings.redis_password else None
    timeout_seconds = settings.redis_timeout_seconds
    client = connect(settings.redis_url.get_secret_value(), password, timeout_seconds)
    return RedisTier(client, timeout_seconds, ttl, on_failure)


def _header_or_none(key: Key, header_field: Any, field_count: Any) -> EntryHeader | None:
    """From the replies to HGET and HLEN, which are errors if the key is not a hash."""
    if not field_count or isinstance(field_count, Exception) or isinstance(header_field, Exception):
        return None
    try:
        return fields.parse_header(key, header_field, field_count)
    except CorruptEntryError:
        return None


def _key_count(info: dict[str, Any]) -> int:
    """Over all of a server's databases, which INFO lists as db0, db1 and so on."""
    databases = [value for name, value in info.items() if name.removeprefix("db").isdecimal()]
    return sum(database["keys"] for database in databases)
