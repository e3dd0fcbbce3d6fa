"""Measures what each encode costs, and counts that cost as saved when its entry is used again.

The cost travels in the entry's header. So a replica that has encoded nothing, or that reads only
headers because the connector reads the rows, counts the same as the one that made the entry.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from cachetools import TTLCache

from mmstitch.cache.entry import EncodeCost
from mmstitch.cache.keys import Key
from mmstitch.runtime.call import current_call
from mmstitch_encoder.metrics import DECODE_SECONDS_SAVED, TOWER_SECONDS_SAVED

# A gateway asks for an entry again when its backend fails over, under the same request ID.
_RECENT_USES = 10_000
_RECENT_SECONDS = 60


@dataclass
class _Work:
    """The seconds of work that one encode has taken so far. Waiting in a queue is no part of it."""

    tower_seconds: float = 0
    decode_seconds: float = 0


_current_work: ContextVar[_Work | None] = ContextVar("work", default=None)


def add_tower_seconds(seconds: float) -> None:
    """Add its share of a batch to the encode that is being measured, if one is."""
    if work := _current_work.get():
        work.tower_seconds += seconds


@contextmanager
def decoding() -> Iterator[None]:
    """Add a block's time to the decoding of the encode that is being measured, if one is."""
    start = time.perf_counter()
    yield
    if work := _current_work.get():
        work.decode_seconds += time.perf_counter() - start


class Savings:
    """One encoder's count of the seconds saved. A request saves each entry's cost at most once."""

    def __init__(self) -> None:
        self._recent_uses: TTLCache[tuple[str, Key], bool] = TTLCache(_RECENT_USES, _RECENT_SECONDS)

    def start_encode(self) -> None:
        """Measure the work of the current task, and of those that it starts, from here on."""
        _current_work.set(_Work())

    def finish_encode(self, *, pieces: int, pieces_encoded: int, is_live: bool) -> EncodeCost:
        """What the encode would have cost with no cache. Its reused tiles count as saved.

        Each of those is taken to cost as much as the average piece that the tower did run.
        """
        work = _current_work.get()
        assert work is not None
        seconds_per_piece = work.tower_seconds / max(pieces_encoded, 1)
        if is_live:
            TOWER_SECONDS_SAVED.inc(seconds_per_piece * (pieces - pieces_encoded))
        return EncodeCost(
            tower_seconds=seconds_per_piece * pieces, decode_seconds=work.decode_seconds
        )

    def count_use(self, key: Key, cost: EncodeCost | None, *, is_hit: bool) -> None:
        """Call it for each live request that gets an entry, also for the one that encoded it."""
        if call := current_call.get():
            if (call.id, key) in self._recent_uses:
                return
            self._recent_uses[call.id, key] = True
        if is_hit and cost:
            TOWER_SECONDS_SAVED.inc(cost.tower_seconds)
            DECODE_SECONDS_SAVED.inc(cost.decode_seconds)
