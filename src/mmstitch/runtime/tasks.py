"""Ways to run coroutines together. None leaves a task running when it returns."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Any, TypeVar

from mmstitch.errors import OverloadedError

_Item = TypeVar("_Item")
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


async def map_with_backpressure(
    call: Callable[[_Item], Awaitable[_T]], items: Sequence[_Item]
) -> list[_T]:
    """`gather_or_cancel` for one request's calls, which must not refuse each other as overload.

    A call that is refused waits for one of the others to end, and is then made again. So the
    request runs as many at once as the replicas have room for. It is refused only if a call is
    refused while it runs alone.
    """
    running = 0
    started = 0
    refused: deque[asyncio.Event] = deque()  # each is set when its call may be made again

    def wake_one() -> None:
        if refused:
            refused.popleft().set()

    async def call_until_admitted(item: _Item) -> _T:
        nonlocal running, started
        while True:
            running += 1
            started += 1
            began_alone, started_before = running == 1, started
            try:
                result = await call(item)
            except OverloadedError:
                if began_alone and started == started_before:
                    raise
            else:
                wake_one()
                return result
            finally:
                running -= 1
            if running:
                refused.append(may_retry := asyncio.Event())
                await may_retry.wait()

    return await gather_or_cancel(map(call_until_admitted, items))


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
