"""Large buffers, cut from one memory mapping and reused.

The first write to new memory takes a page fault for every 4 kB. For an embedding or a decoded
photo, those faults cost more than reading the bytes from Redis. malloc returns blocks of that size
to the system, so each use would pay again.
"""

import math
import mmap
import os
import threading
import weakref
from bisect import bisect
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Self

import numpy as np

# Takes a size, and gives a writable buffer of that many bytes, whose contents are undefined.
Allocate = Callable[[int], memoryview]

SMALLEST_BUFFER_BYTES = 2**20  # malloc reuses smaller blocks by itself


def allocate_on_heap(size: int) -> memoryview:
    return np.empty(size, np.uint8).data


class Arena:
    """A first-fit allocator over a memory mapping. Thread-safe.

    A buffer is free again when the last view of it is gone, including arrays and tensors that
    were made from it. So nothing is freed by hand, and nothing is overwritten while in use.
    """

    def __init__(self, mapping: mmap.mmap) -> None:
        self._mapping = mapping
        self.size = len(mapping)
        self._address = _address_of(memoryview(mapping))
        self._free = [(0, self.size)]  # (start, end), in order, and never adjacent
        # Finalizers may run inside `try_allocate`, so they only queue their range.
        self._released: deque[tuple[int, int]] = deque()
        self._lock = threading.Lock()

    @classmethod
    def private(cls, size: int) -> Self:
        """An arena for this process alone. Its pages take memory from their first use on."""
        physical = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        size = max(mmap.PAGESIZE, min(size, physical // 2))
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # not every kernel has huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)
        return cls(mapping)

    def allocate(self, size: int) -> memoryview:
        """A buffer in the arena, or on the heap if it is small or the arena has no room."""
        buffer = self.try_allocate(size) if size >= SMALLEST_BUFFER_BYTES else None
        return allocate_on_heap(size) if buffer is None else buffer

    def try_allocate(self, size: int) -> memoryview | None:
        """A buffer in the arena, or None if no free range is large enough."""
        length = math.ceil(size / mmap.PAGESIZE) * mmap.PAGESIZE
        with self._lock:
            while self._released:
                self._add_free_range(*self._released.popleft())
            start = self._take_free_range(length)
        if start is None:
            return None
        block = np.frombuffer(self._mapping, np.uint8, size, start)
        weakref.finalize(block, self._released.append, (start, start + length))
        return block.data

    def offset_of(self, buffer: memoryview) -> int | None:
        """Where a buffer, or a slice of one, starts in the mapping. None if it is on the heap."""
        offset = _address_of(buffer) - self._address
        return offset if 0 <= offset < self.size else None

    def _take_free_range(self, length: int) -> int | None:
        for index, (start, end) in enumerate(self._free):
            if end - start > length:
                self._free[index] = (start + length, end)
                return start
            if end - start == length:
                del self._free[index]
                return start
        return None

    def _add_free_range(self, start: int, end: int) -> None:
        """Insert a range in order, and merge it with the neighbours that it touches."""
        index = bisect(self._free, (start, end))
        if index < len(self._free) and self._free[index][0] == end:
            _, end = self._free.pop(index)
        if index > 0 and self._free[index - 1][1] == start:
            index -= 1
            start, _ = self._free.pop(index)
        self._free.insert(index, (start, end))


def _address_of(buffer: memoryview) -> int:
    return np.frombuffer(buffer, np.uint8).ctypes.data
