"""The threads of a run. Each gathers a batch of items, warms it, and records the outcomes."""

import queue
import threading
import time
from collections.abc import Iterable

from mmstitch.wire.warm_batch import MAX_BATCH_IMAGES
from mmstitch_cli.warm.items import Item, Outcome, ReadItem
from mmstitch_cli.warm.progress import Progress
from mmstitch_cli.warm.warmer import Warmer

_MAX_BATCH_BYTES = 2**20  # beside this much, a call's own cost is small
_MAX_GATHERING_SECONDS = 0.05  # so slow downloads stay spread over the threads
_QUICK_BATCH_SECONDS = 1
_SLOW_BATCH_SECONDS = 3


class Workers:
    """Works on `concurrency` batches at a time. After a fatal error, those in flight still finish.

    A batch starts as one item, and grows only while batches are quick. So with a slow tower,
    no more images wait in the encoders than there are threads.
    """

    def __init__(self, warmer: Warmer, concurrency: int, progress: Progress) -> None:
        self._warmer = warmer
        self._concurrency = concurrency
        self._progress = progress
        # It is short because an item may hold its file already. None tells the threads to end.
        self._items: queue.Queue[Item | None] = queue.Queue(1)
        self._batch_size = 1
        self._recording = threading.Lock()
        self._fatal: list[Exception] = []

    def run(self, items: Iterable[Item]) -> None:
        # Daemons, so that Ctrl-C need not wait for a download that has stalled.
        threads = [
            threading.Thread(target=self._work, daemon=True) for _ in range(self._concurrency)
        ]
        for thread in threads:
            thread.start()
        for item in items:
            if self._fatal:
                break
            self._items.put(item)
        for _ in threads:
            self._items.put(None)
        for thread in threads:
            thread.join()
        if self._fatal:
            raise self._fatal[0]

    def _work(self) -> None:
        is_last = False
        while not is_last:
            try:
                batch, is_last = self._gather()
                self._warm(batch)
            except Exception as error:
                self._fatal.append(error)
                self._warmer.stopping.set()

    def _gather(self) -> tuple[list[ReadItem], bool]:
        """Read the next batch. Returns it, and whether the items have ended."""
        batch: list[ReadItem] = []
        batch_bytes = 0
        item = self._items.get()
        deadline = time.monotonic() + _MAX_GATHERING_SECONDS
        while item:
            if self._fatal:
                return batch, False
            read = self._warmer.read(item)
            if isinstance(read, Outcome):
                self._record(read)
            else:
                batch.append(read)
                batch_bytes += len(read.file.data or b"") if read.file else 0
            seconds_left = deadline - time.monotonic()
            is_full = len(batch) >= self._batch_size or batch_bytes >= _MAX_BATCH_BYTES
            if is_full or seconds_left <= 0:
                return batch, False
            try:
                item = self._items.get(timeout=seconds_left)
            except queue.Empty:
                return batch, False
        return batch, True

    def _warm(self, batch: list[ReadItem]) -> None:
        start = time.monotonic()
        for outcome in self._warmer.warm(batch):
            self._record(outcome)
        seconds = time.monotonic() - start
        if seconds > _SLOW_BATCH_SECONDS:
            self._batch_size = max(1, int(len(batch) * _QUICK_BATCH_SECONDS / seconds))
        elif seconds < _QUICK_BATCH_SECONDS and self._warmer.takes_batches:
            self._batch_size = min(MAX_BATCH_IMAGES, max(self._batch_size, 2 * len(batch)))

    def _record(self, outcome: Outcome) -> None:
        with self._recording:
            self._warmer.ledger.record(outcome.line)
            self._progress.add(outcome)
