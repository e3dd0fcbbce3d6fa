"""Bounds the two kinds of memory that no budget counts.

- gRPC tells a message's size only when all of it has come, so many large ones can be half there.
- A failed request's exception often lies in a reference cycle with its frames, and so keeps its
  body until the garbage collector comes by. That counts objects, and knows nothing of their size.
"""

import asyncio
import gc
from collections.abc import Callable

from mmstitch.memory.allocator import return_freed_memory
from mmstitch.memory.usage import resident_bytes
from mmstitch.runtime.arrivals import Arrivals
from mmstitch.runtime.budget import Budget

_PERIOD_SECONDS = 0.05
MAX_UNCOLLECTED_BYTES = 64 * 2**20
_SLACK_BYTES = 256 * 2**20  # for the streams' own state and buffers


class MemoryGuard:
    """Keeps a service's growth under a ceiling, at the cost of the requests still arriving."""

    def __init__(self, arrivals: Arrivals, request_bytes: Budget) -> None:
        self._arrivals = arrivals
        self._request_bytes = request_bytes
        self._uncollected_bytes = 0

    def note_failure(self, request_bytes: int) -> None:
        """Collect the garbage, once failed requests may have left enough of it."""
        self._uncollected_bytes += request_bytes
        if self._uncollected_bytes > MAX_UNCOLLECTED_BYTES:
            self._uncollected_bytes = 0
            asyncio.get_running_loop().call_later(_PERIOD_SECONDS, gc.collect)

    async def watch(self, other_held_bytes: Callable[[], int]) -> None:
        """Until cancelled, drop arriving gRPC requests whenever they take more than their limit.

        Their size is what the process has grown by, less what its admitted requests hold.
        """
        size_at_start = resident_bytes()

        def is_too_large() -> bool:
            held = self._request_bytes.used + other_held_bytes()
            uncounted = resident_bytes() - size_at_start - held
            return uncounted > self._request_bytes.limit + _SLACK_BYTES

        while True:
            await asyncio.sleep(_PERIOD_SECONDS)
            if is_too_large():
                await asyncio.to_thread(return_freed_memory)
            if is_too_large():
                self._arrivals.drop_opaque(older_than_seconds=_PERIOD_SECONDS)
