"""The memory tier, inside each encoder."""

from cachetools import TLRUCache

from mmstitch.cache.entry import Entry, EntryHeader
from mmstitch.cache.keys import AliasKey, Key
from mmstitch.cache.tier import Tier, Ttl, Usage
from mmstitch.memory.arena import Allocate, allocate_on_heap

_MAX_ALIASES = 50_000


class MemoryTier(Tier):
    """An in-process LRU cache with a TTL, bounded in bytes. No method waits or fails."""

    def __init__(self, limit_bytes: int, ttl: Ttl) -> None:
        self._limit_bytes = limit_bytes
        self._entries: TLRUCache[Key, Entry] = TLRUCache(
            limit_bytes,
            ttu=lambda key, _, now: now + ttl(key),
            getsizeof=lambda entry: len(entry.data),
        )
        self._aliases: TLRUCache[AliasKey, str] = TLRUCache(
            _MAX_ALIASES, ttu=lambda key, _, now: now + ttl(key)
        )

    async def get(self, key: Key, allocate: Allocate = allocate_on_heap) -> Entry | None:
        return self._entries.get(key)

    async def header(self, key: Key, *, renew: bool = False) -> EntryHeader | None:
        entry = self._entries.get(key)
        if entry and renew:
            self._entries[key] = entry
        return entry.header if entry else None

    async def put(self, key: Key, entry: Entry) -> None:
        if len(entry.data) <= self._limit_bytes:
            self._entries[key] = entry

    async def remove(self, key: Key) -> bool:
        return self._entries.pop(key, None) is not None

    async def get_alias(self, key: AliasKey) -> str | None:
        sha256 = self._aliases.get(key)
        if sha256:
            self._aliases[key] = sha256
        return sha256

    async def put_alias(self, key: AliasKey, sha256: str) -> None:
        self._aliases[key] = sha256

    async def usage(self, key: Key | None = None) -> Usage:
        return Usage(len(self._entries), int(self._entries.currsize), self._limit_bytes)
