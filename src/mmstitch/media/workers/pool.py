"""The process's idle media workers.

A worker keeps nothing from one job to the next, so one pool serves the whole process. It starts a
worker whenever none is idle: its callers bound their number, by how many jobs they run at once.
"""

import atexit
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mmstitch.errors import OverloadedError
from mmstitch.media.workers.worker import Worker

_idle: deque[Worker] = deque()  # its appends and pops are thread-safe


def prestart(count: int) -> None:
    """Have this many workers idle, so that the first requests need not wait for one to start."""
    while len(_idle) < count:
        _idle.append(Worker())


@contextmanager
def borrow() -> Iterator[Worker]:
    """A worker for the caller alone. One that dies meanwhile is not lent again."""
    worker = _take()
    try:
        yield worker
    finally:
        if worker.is_reusable:
            worker.buffer.shrink()
            _idle.append(worker)
        else:
            worker.close()


def _take() -> Worker:
    with suppress(IndexError):
        while (worker := _idle.pop()).has_exited:  # the latest used, whose pages are warm
            worker.close()
        return worker
    try:
        return Worker()
    except OSError as error:
        raise OverloadedError(f"busy: cannot start a media worker: {error.strerror}") from None


@atexit.register
def close_idle() -> None:
    while _idle:
        _idle.pop().close()
