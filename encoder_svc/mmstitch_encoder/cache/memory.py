"""The memory tier: least recently used entries go first, and old ones expire."""

from cachetools import TTLCache

from mmstitch.entry import Entry, Key


class MemoryStore:
    def __init__(self, size_bytes: int, ttl_seconds: float) -> None:
        self._entries: TTLCache[Key, Entry] = TTLCache(size_bytes, ttl_seconds, getsizeof=_size)

    def get(self, key: Key) -> Entry | None:
        return self._entries.get(key)

    def put(self, key: Key, entry: Entry) -> None:
        if _size(entry) <= self._entries.maxsize:
            self._entries[key] = entry


def _size(entry: Entry) -> int:
    return len(entry.embedding.data)
