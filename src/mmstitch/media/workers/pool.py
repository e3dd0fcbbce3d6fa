"""The process's idle media workers.

A worker keeps nothing from one job to the next, so one pool for each medium serves the whole
process. It starts a worker whenever none is idle: its callers bound their number, by how many jobs
they run at once.
"""

import atexit
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import get_args

from mmstitch.errors import OverloadedError
from mmstitch.media.workers.protocol import Medium
from mmstitch.media.workers.worker import Worker

# A deque's appends and pops are thread-safe.
_idle: dict[Medium, deque[Worker]] = {medium: deque() for medium in get_args(Medium)}


def prestart(count: int, medium: Medium = "image") -> None:
    """Have this many workers idle, so that the first requests need not wait for one to start."""
    while len(_idle[medium]) < count:
        _idle[medium].append(Worker(medium))


@contextmanager
def borrow(medium: Medium = "image") -> Iterator[Worker]:
    """A worker for the caller alone. One that dies meanwhile is not lent again."""
    worker = _take(medium)
    try:
        yield worker
    finally:
        if worker.is_reusable:
            worker.buffer.shrink()
            _idle[medium].append(worker)
        else:
            worker.close()


def _take(medium: Medium) -> Worker:
    with suppress(IndexError):
        while (worker := _idle[medium].pop()).has_exited:  # the latest used: its pages are warm
            worker.close()
        return worker
    try:
        return Worker(medium)
    except OSError as error:
        raise OverloadedError(f"busy: cannot start a media worker: {error.strerror}") from None


@atexit.register
def close_idle() -> None:
    for workers in _idle.values():
        while workers:
            workers.pop().close()
