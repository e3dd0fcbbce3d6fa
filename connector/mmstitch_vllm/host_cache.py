"""The entries that one vLLM server has in host memory, or is reading into it."""

import logging
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field

from mmstitch.cache.references import Reference
from mmstitch.memory.arena import Arena, allocate_on_heap
from mmstitch_vllm.reader import Source

logger = logging.getLogger(__name__)

_MAX_IDLE_ENTRIES = 4096  # so that tiny entries cannot make the bookkeeping slow

# Starts to fill a buffer with an entry's rows.
Read = Callable[[Reference, Source, memoryview], Future[None]]


@dataclass
class HostEntry:
    """A buffer, which has the entry's rows once `read` has succeeded."""

    buffer: memoryview = field(repr=False)
    read: Future[None]
    holders: int = 0

    @property
    def is_loaded(self) -> bool:
        return self.read.done() and self.read.exception() is None


class HostCache:
    """Keeps an entry while requests hold it, and afterwards until its room is needed.

    So an image that returns is not read again, whether or not vLLM's own encoder cache still has
    it. And whenever vLLM drops rows that a request needs, they can be handed over again at once.
    It is for one thread, and only `wait_for_a_read` waits.
    """

    def __init__(self, read: Read, arena: Arena) -> None:
        self._read = read
        self._arena = arena
        self._held: dict[Reference, HostEntry] = {}
        self._idle: OrderedDict[Reference, HostEntry] = OrderedDict()  # least recently used first
        self.held_bytes = 0

    def __getitem__(self, reference: Reference) -> HostEntry:
        """An entry that is held."""
        return self._held[reference]

    def is_held(self, reference: Reference) -> bool:
        return reference in self._held

    def acquire(self, sources: dict[Reference, Source]) -> None:
        """Hold these entries, and start to read those that are not here."""
        # Those that are here go first, or making room for the others could drop them.
        for reference in sorted(sources, key=lambda entry: entry not in self._idle):
            if reference not in self._held:
                entry = self._idle.pop(reference, None)
                self._held[reference] = entry or self._load(reference, sources[reference])
                self.held_bytes += reference.entry_bytes
            self._held[reference].holders += 1

    def release(self, reference: Reference) -> None:
        entry = self._held[reference]
        entry.holders -= 1
        if entry.holders:
            return
        del self._held[reference]
        self.held_bytes -= reference.entry_bytes
        if not entry.is_loaded:
            entry.read.cancel()
        elif self._arena.offset_of(entry.buffer) is not None:
            self._idle[reference] = entry
            if len(self._idle) > _MAX_IDLE_ENTRIES:
                self._idle.popitem(last=False)

    def wait_for_a_read(self, seconds: float) -> None:
        """Sleep until one of the running reads ends, or for that long. With none, return now."""
        running = [entry.read for entry in self._held.values() if not entry.read.done()]
        if running:
            wait(running, seconds, return_when=FIRST_COMPLETED)

    def _load(self, reference: Reference, source: Source) -> HostEntry:
        try:
            buffer = self._allocate(reference.entry_bytes)
        except (MemoryError, OverflowError, ValueError) as error:  # the last two for absurd sizes
            # Raised here, in vLLM's scheduler, it would end the engine and not just the request.
            failed: Future[None] = Future()
            failed.set_exception(MemoryError(f"there is no memory for it: {error}"))
            return HostEntry(memoryview(b""), failed)
        return HostEntry(buffer, self._read(reference, source, buffer))

    def _allocate(self, size: int) -> memoryview:
        buffer = self._arena.try_allocate(size)
        if buffer is None and size <= self._largest_unheld_range():
            while buffer is None and self._idle:
                self._idle.popitem(last=False)
                buffer = self._arena.try_allocate(size)
        if buffer is None:
            logger.warning(
                "no room for an entry of %d bytes, so it takes a slower way to the workers; "
                "raise MMSTITCH_MAX_CONNECTOR_BYTES",
                size,
            )
            return allocate_on_heap(size)
        return buffer

    def _largest_unheld_range(self) -> int:
        """The most bytes in one piece that dropping every idle entry could free."""
        held_ranges = []
        for entry in self._held.values():
            start = self._arena.offset_of(entry.buffer)
            if start is not None:
                held_ranges.append((start, start + len(entry.buffer)))
        largest = 0
        previous_end = 0
        for start, end in sorted(held_ranges):
            largest = max(largest, start - previous_end)
            previous_end = end
        return max(largest, self._arena.size - previous_end)
