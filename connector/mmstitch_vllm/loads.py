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
class Need:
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
class _Hold:
    """What one request holds."""

    needs: Sequence[Need]
    entries: set[Reference]
    is_ready: bool = False


class Loads:
    """Admits requests to the host cache. It is for one thread, and no method waits."""

    def __init__(self, cache: HostCache, limit_bytes: int) -> None:
        """Requests wait while those before them hold `limit_bytes`. One alone may exceed it."""
        self._cache = cache
        self._limit_bytes = limit_bytes
        self._holds: dict[str, _Hold] = {}
        self._ready: dict[str, dict[str, Need]] = {}  # by identifier, then by request
        self._failed: set[str] = set()
        self._next_in_line: str | None = None  # or small requests would starve a large one

    @property
    def held_bytes(self) -> int:
        return self._cache.held_bytes

    def ensure(self, request: str, needs: Sequence[Need]) -> bool:
        """Whether all of these are here. What the request held beyond them is released."""
        if request in self._failed:
            return False
        hold = self._holds.get(request)
        if hold is None or hold.needs != needs:
            hold = self._hold(request, needs)
        if hold is None:
            return False
        if not hold.is_ready:
            self._poll(request, hold)
        return hold.is_ready

    def has(self, identifier: str) -> bool:
        return identifier in self._ready

    def rows(self, identifier: str) -> ItemRows:
        need = next(iter(self._ready[identifier].values()))
        reference = need.reference
        start = reference.first_row * reference.row_bytes
        end = start + need.length * reference.row_bytes
        data = self._cache[need.entry].buffer[start:end]
        return ItemRows(reference.dtype, (need.length, reference.shape[1]), data)

    def fail(self, request: str) -> None:
        self.release(request)
        self._failed.add(request)

    def take_failed(self) -> set[str]:
        failed, self._failed = self._failed, set()
        return failed

    def release(self, request: str) -> None:
        if self._next_in_line == request:
            self._next_in_line = None
        hold = self._holds.pop(request, None)
        if hold is None:
            return
        if hold.is_ready:
            for identifier in {need.identifier for need in hold.needs}:
                del self._ready[identifier][request]
                if not self._ready[identifier]:
                    del self._ready[identifier]
        for entry in hold.entries:
            self._cache.release(entry)

    def _hold(self, request: str, needs: Sequence[Need]) -> _Hold | None:
        """All of a request's entries or none, or two requests could each wait for the other's."""
        sources = {need.entry: need.source for need in needs}
        new_bytes = sum(e.entry_bytes for e in sources if not self._cache.is_held(e))
        is_full = self.held_bytes > 0 and self.held_bytes + new_bytes > self._limit_bytes
        is_behind_another = self._next_in_line not in (None, request)
        if new_bytes and (is_full or is_behind_another):
            self.release(request)
            self._next_in_line = self._next_in_line or request
            return None
        self._cache.acquire(sources)
        self.release(request)
        self._holds[request] = _Hold(needs, set(sources))
        return self._holds[request]

    def _poll(self, request: str, hold: _Hold) -> None:
        """Mark the request as ready if its reads have all ended well, or as failed."""
        for entry in hold.entries:
            read = self._cache[entry].read
            if read.done() and (error := read.exception()):
                logger.warning("failing the request %s for %s: %s", request, entry.key, error)
                self.fail(request)
                return
        if all(self._cache[entry].is_loaded for entry in hold.entries):
            hold.is_ready = True
            for need in hold.needs:
                self._ready.setdefault(need.identifier, {})[request] = need
