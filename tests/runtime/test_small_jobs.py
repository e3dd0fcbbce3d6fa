"""Warming's small jobs share a slot, and still make way for live requests."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from mmstitch.runtime.priority import Priority, PrioritySemaphore
from mmstitch.runtime.small_jobs import SmallJobs


@pytest.fixture
def slots():
    return PrioritySemaphore(1)


@pytest.fixture
def jobs(slots):
    with ThreadPoolExecutor(1) as threads:
        yield SmallJobs(slots, threads)


def warming(namespace=""):
    return Priority(namespace=namespace, is_live=False)


async def test_each_job_gets_its_own_result_or_error(jobs):
    runs = [jobs.run(warming(), partial(divmod, 100, divisor)) for divisor in range(40)]
    failure, *results = await asyncio.gather(*runs, return_exceptions=True)
    assert isinstance(failure, ZeroDivisionError)
    assert results == [divmod(100, divisor) for divisor in range(1, 40)]


async def test_a_live_request_waits_for_one_costly_job_and_not_for_its_group(jobs, slots):
    order, started, loop = [], asyncio.Event(), asyncio.get_running_loop()
    is_waiting = asyncio.Event()

    def costly():
        loop.call_soon_threadsafe(started.set)
        asyncio.run_coroutine_threadsafe(is_waiting.wait(), loop).result()
        time.sleep(0.1)
        order.append("warming")

    group = asyncio.gather(*(jobs.run(warming(), costly) for _ in range(3)))
    await started.wait()
    is_waiting.set()
    async with slots.take(Priority()):
        order.append("live")
    await group
    assert order == ["warming", "live", "warming", "warming"]


async def test_a_live_request_that_joins_a_job_takes_its_group_to_the_front(jobs, slots):
    order, joined = [], warming("later")
    async with slots.take(Priority()):
        runs = asyncio.gather(
            jobs.run(warming("earlier"), partial(order.append, "earlier")),
            jobs.run(joined, partial(order.append, "joined")),
        )
        for _ in range(5):  # until both groups wait for the slot
            await asyncio.sleep(0)
        joined.make_live()
    await runs
    assert order == ["joined", "earlier"]


async def test_a_cancelled_job_leaves_its_group_running(jobs):
    leaving, staying = (asyncio.create_task(jobs.run(warming(), int)) for _ in range(2))
    await asyncio.sleep(0)
    leaving.cancel()
    assert await staying == 0
