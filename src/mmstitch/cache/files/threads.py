"""A pool of daemon threads, for calls into a file system that may hang.

ThreadPoolExecutor would wait for such a call when the process exits.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

_T = TypeVar("_T")


class DaemonThreads:
    """Starts a thread whenever none is idle, so its caller must bound the calls under way."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._started = 0

    def submit(self, work: Callable[[], _T]) -> Future[_T]:
        result: Future[_T] = Future()
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()
            self._started += 1
        self._calls.put(partial(_settle, result, work))
        return result

    def close(self) -> None:
        """Each thread ends once it is idle."""
        for _ in range(self._started):
            self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            call()
            del call  # or an idle thread would keep an entry's buffer
            self._idle.release()


def _settle(result: Future[_T], work: Callable[[], _T]) -> None:
    try:
        result.set_result(work())
    except Exception as error:
        result.set_exception(error)
