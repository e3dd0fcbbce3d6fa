"""For a call that works on many images, each of which succeeds or fails alone."""

import logging
from collections.abc import Awaitable
from typing import TypeVar

from mmstitch.errors import MmstitchError, unforeseen_error

logger = logging.getLogger(__name__)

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
