"""Concurrency that leaves nothing running behind it."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

_T = TypeVar("_T")


async def all_or_none(work: Iterable[Coroutine[Any, Any, _T]]) -> list[_T]:
    """Like gather, but the first failure cancels the rest."""
    tasks = [asyncio.create_task(item) for item in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await _end(tasks)


async def until_first(*work: Coroutine[Any, Any, None]) -> None:
    """Run until one of them ends or fails, and cancel the rest."""
    tasks = [asyncio.create_task(item) for item in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        await _end(tasks)


async def _end(tasks: Iterable[asyncio.Task[Any]]) -> None:
    await asyncio.gather(*(task for task in tasks if task.cancel()), return_exceptions=True)
