"""The limits on CPU time and memory that a worker sets itself, and the kernel enforces."""

import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from mmstitch.memory.usage import data_bytes


@contextmanager
def cpu_limit(seconds: float) -> Iterator[None]:
    """Past this CPU time, SIGPROF ends the process, even inside a decoder's C code.

    It is not wall time, so that a busy machine refuses no good file.
    """
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


@contextmanager
def memory_limit(more_bytes: int) -> Iterator[None]:
    """Allocations fail once the process has grown by this much. Only Linux can enforce it."""
    if sys.platform != "linux":
        yield
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = data_bytes() + more_bytes
    if hard != resource.RLIM_INFINITY:
        limit = min(limit, hard)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
