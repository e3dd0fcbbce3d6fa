"""The interface of a cache tier."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from mmstitch.cache.entry import Entry, EntryHeader
from mmstitch.cache.keys import AliasKey, Key
from mmstitch.memory.arena import Allocate, allocate_on_heap

Ttl = Callable[[Key | AliasKey], int]  # a time to live, in seconds

_BYTES_PER_TIMEOUT = 32 * 2**20


def transfer_seconds(timeout_seconds: float, size: int) -> float:
    """How long moving an entry may take: the timeout, and as long again for each 32 MiB."""
    return timeout_seconds * (1 + size / _BYTES_PER_TIMEOUT)


class TierError(Exception):
    """A tier is down, slow or full. This may cost speed, never a request that has its image."""


@dataclass(frozen=True)
class Usage:
    """How full a tier is."""

    entries: int
    used_bytes: int
    limit_bytes: int  # 0 means no limit
    eviction_policy: str = ""
    evictions: int = 0
    is_partial: bool = False  # counting stopped early, so there are more entries and bytes


class Tier(ABC):
    """One level of the cache, such as memory, Redis or the store.

    It may lose any entry at any time. It is used from one event loop.
    Any method but `footprint` may raise TierError.
    """

    @property
    def errors(self) -> int:
        """How many operations have failed."""
        return 0

    @abstractmethod
    async def get(self, key: Key, allocate: Allocate = allocate_on_heap) -> Entry | None:
        """The whole entry. Raises CorruptEntryError if it fails the tier's checks.

        A tier that must copy the values reads them into one buffer from `allocate`.
        """

    @abstractmethod
    async def header(self, key: Key, *, renew: bool = False) -> EntryHeader | None:
        """An entry's header, without reading its values. With `renew`, its TTL starts again."""

    @abstractmethod
    async def put(self, key: Key, entry: Entry) -> None:
        """Write all of the entry or none of it, in place of what the key held."""

    @abstractmethod
    async def remove(self, key: Key) -> bool:
        """Remove an entry. Returns whether there was one."""

    @abstractmethod
    async def get_alias(self, key: AliasKey) -> str | None:
        """The image's hash that an alias stands for. Its TTL starts again."""

    @abstractmethod
    async def put_alias(self, key: AliasKey, sha256: str) -> None:
        """Point an alias at an image's hash, in place of what it stood for."""

    @abstractmethod
    async def usage(self, key: Key | None = None) -> Usage:
        """How full the whole tier is. With `key`, only the bytes of its shard."""

    def footprint(self, data_bytes: int) -> int:
        """About how much of the tier an entry with that many bytes of values takes."""
        return data_bytes

    async def close(self) -> None:
        """Release its connections and threads, if it has any."""
        return
