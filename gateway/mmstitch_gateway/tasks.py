"""Two ways to run coroutines together. Neither leaves a task running when it returns."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

_T = TypeVar("_T")


async def gather_or_cancel(work: Iterable[Coroutine[Any, Any, _T]]) -> list[_T]:
    """The results, in order. The first failure cancels the rest, and is raised as itself.

    A TaskGroup does the work. Its ExceptionGroup is unwrapped, because each frontend finds a
    reply's status by the error's class.
    """
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in work]
    except ExceptionGroup as failures:
        first_failure = failures.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise first_failure


async def race(*work: Coroutine[Any, Any, None]) -> None:
    """Run until one of them returns or fails, and cancel the rest. A tie goes to the first listed.

    This is not a task group, asyncio's or anyio's, because those report every failure. Ties are
    usual here: uvicorn reports a disconnect as soon as a reply is complete, and that is no failure.
    """
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        winner = next(task for task in tasks if task.done())
        winner.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
