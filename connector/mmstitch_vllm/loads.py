"""Which entries each request needs, and whether they have arrived. It knows nothing of vLLM.

A request is scheduled only once its rows are in host memory, and they stay there until it has
passed them. So an entry that Redis evicts at any moment fails its request, and never a worker.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from mmstitch.cache.references import Reference
from mmstitch.types.results import Dtype
from mmstitch_vllm.host_cache import HostCache
from mmstitch_vllm.reader import Source

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RequestItem:
    """One multimodal item of a request: some prompt positions, and the rows that they take."""

    identifier: str  # in vLLM's encoder cache
    offset: int
    length: int
    reference: Reference
    source: Source = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.reference.first_row + self.length > self.reference.shape[0]:
            raise ValueError("an item has more positions than its entry has rows")

    @property
    def entry(self) -> Reference:
        """The reference to all of the entry, which its items share."""
        return self.reference.model_copy(update={"first_row": 0})


@dataclass(frozen=True)
class ItemRows:
    """An item's rows, as a view of its entry."""

    dtype: Dtype
    shape: tuple[int, int]
    data: memoryview = field(repr=False)


@dataclass
class _HeldEntries:
    """What one request holds."""

    items: Sequence[RequestItem]
    entries: set[Reference]
    is_ready: bool = False


class LoadTracker:
    """Admits requests to the host cache. It is for one thread, and no method waits."""

    def __init__(self, cache: HostCache, limit_bytes: int) -> None:
        """Requests wait while those before them hold `limit_bytes`. One alone may exceed it."""
        self._cache = cache
        self._limit_bytes = limit_bytes
        self._holds: dict[str, _HeldEntries] = {}
        self._ready: dict[str, dict[str, RequestItem]] = {}  # by identifier, then by request
        self._failed: set[str] = set()
        self._next_in_line: str | None = None  # or small requests would starve a large one

    @property
    def held_bytes(self) -> int:
        return self._cache.held_bytes

    def ensure(self, request: str, items: Sequence[RequestItem]) -> bool:
        """Whether all of these are here. What the request held beyond them is released."""
        if request in self._failed:
            return False
        held = self._holds.get(request)
        if held is None or held.items != items:
            held = self._hold(request, items)
        if held is None:
            return False
        if not held.is_ready:
            self._poll(request, held)
        return held.is_ready

    def has(self, identifier: str) -> bool:
        return identifier in self._ready

    def rows(self, identifier: str) -> ItemRows:
        item = next(iter(self._ready[identifier].values()))
        reference = item.reference
        start = reference.first_row * reference.row_bytes
        end = start + item.length * reference.row_bytes
        data = self._cache[item.entry].buffer[start:end]
        return ItemRows(reference.dtype, (item.length, reference.shape[1]), data)

    def fail(self, request: str) -> None:
        self.release(request)
        self._failed.add(request)

    def take_failed(self) -> set[str]:
        failed, self._failed = self._failed, set()
        return failed

    def release(self, request: str) -> None:
        if self._next_in_line == request:
            self._next_in_line = None
        held = self._holds.pop(request, None)
        if held is None:
            return
        if held.is_ready:
            for identifier in {item.identifier for item in held.items}:
                del self._ready[identifier][request]
                if not self._ready[identifier]:
                    del self._ready[identifier]
        for entry in held.entries:
            self._cache.release(entry)

    def _hold(self, request: str, items: Sequence[RequestItem]) -> _HeldEntries | None:
        """Hold a request's entries in the host cache. Returns None if it must wait for room.

        It takes all of them or none, or two requests could each wait for the other's.
        """
        sources = {item.entry: item.source for item in items}
        new_bytes = sum(e.entry_bytes for e in sources if not self._cache.is_held(e))
        is_full = self.held_bytes > 0 and self.held_bytes + new_bytes > self._limit_bytes
        is_behind_another = self._next_in_line not in (None, request)
        if new_bytes and (is_full or is_behind_another):
            self.release(request)
            self._next_in_line = self._next_in_line or request
            return None
        self._cache.acquire(sources)
        self.release(request)
        self._holds[request] = _HeldEntries(items, set(sources))
        return self._holds[request]

    def _poll(self, request: str, held: _HeldEntries) -> None:
        """Mark the request as ready if its reads have all ended well, or as failed."""
        for entry in held.entries:
            read = self._cache[entry].read
            if read.done() and (error := read.exception()):
                logger.warning("failing the request %s for %s: %s", request, entry.key, error)
                self.fail(request)
                return
        if all(self._cache[entry].is_loaded for entry in held.entries):
            held.is_ready = True
            for item in held.items:
                self._ready.setdefault(item.identifier, {})[request] = item
