"""Runs warming's small jobs in groups, because each costs about as much as handing it to a thread.

A group's images also finish together, and so share the tower's next batch and a write to Redis.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from contextlib import ExitStack
from contextvars import copy_context
from functools import partial
from typing import Any, NamedTuple, TypeVar

from mmstitch.cache.coalescing import Coalescer
from mmstitch.runtime.priority import Priority, PrioritySemaphore, run_to_end

_T = TypeVar("_T")

SMALL_FILE_BYTES = 2**16
_MAX_JOBS = 16
_TURN_SECONDS = 0.05  # after which a group gives up its slot, because others may be waiting


class _Job(NamedTuple):
    priority: Priority
    work: Callable[[], Any]


class SmallJobs:
    """One namespace's jobs that arrive at the same moment share a slot, and run one by one."""

    def __init__(self, slots: PrioritySemaphore, threads: Executor) -> None:
        self._slots = slots
        self._threads = threads
        self._groups = Coalescer(self._run_group, _MAX_JOBS)

    async def run(self, priority: Priority, work: Callable[[], _T]) -> _T:
        """Each job succeeds or fails alone. One that is cancelled still runs with its group."""
        job = _Job(priority, partial(copy_context().run, work))
        finished: Future[_T] = await self._groups.ask(priority.namespace, job)
        return finished.result()

    async def _run_group(self, jobs: Sequence[_Job]) -> list[Future[Any]]:
        is_live = any(job.priority.is_live for job in jobs)
        group = Priority(namespace=jobs[0].priority.namespace, is_live=is_live)
        with ExitStack() as watching:
            for job in jobs:  # a live request that joins one takes the group to the front
                job.priority.on_live.append(group.make_live)
                watching.callback(job.priority.on_live.remove, group.make_live)
            finished: list[Future[Any]] = []
            while remaining := jobs[len(finished) :]:
                async with self._slots.take(group):
                    finished += await run_to_end(self._threads, _take_turn, remaining)
            return finished


def _take_turn(jobs: Sequence[_Job]) -> list[Future[Any]]:
    """Run the first jobs, until the turn's time is up. A small file can still be a costly one."""
    deadline = time.monotonic() + _TURN_SECONDS
    finished = []
    for job in jobs:
        outcome: Future[Any] = Future()
        try:
            outcome.set_result(job.work())
        except Exception as error:
            outcome.set_exception(error)
        finished.append(outcome)
        if time.monotonic() > deadline:
            break
    return finished
