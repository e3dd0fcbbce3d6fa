"""For a call that works on many images, each of which succeeds or fails alone."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from mmstitch.errors import MmstitchError, OverloadedError, unforeseen_error
from mmstitch.runtime.tasks import map_with_backpressure

logger = logging.getLogger(__name__)

_Item = TypeVar("_Item")
_T = TypeVar("_T")


async def result_or_error(work: Awaitable[_T]) -> _T | MmstitchError:
    """The result, or the error that a call of its own would have been answered with."""
    try:
        return await work
    except MmstitchError as error:
        return error.with_traceback(None)  # which would keep the file alive
    except Exception:
        logger.exception("an image of a batch failed")
        return unforeseen_error()


async def results_or_errors(
    call: Callable[[_Item], Awaitable[_T]], items: Sequence[_Item]
) -> list[_T | MmstitchError]:
    """`result_or_error` for all the items at once. They wait for each other's room in a queue."""
    results: dict[int, _T | MmstitchError] = {}

    async def attempt(index: int) -> None:
        result = await result_or_error(call(items[index]))
        if isinstance(result, OverloadedError):
            raise result
        results[index] = result

    try:
        await map_with_backpressure(attempt, range(len(items)))
    except OverloadedError as error:  # others have the room, so the rest of the batch is refused
        return [results.get(index, error) for index in range(len(items))]
    return [results[index] for index in range(len(items))]
