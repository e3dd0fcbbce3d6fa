"""Background tasks that a bug cannot end."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextvars import Context

from mmstitch.runtime.telemetry.metrics import TASK_FAILURES

logger = logging.getLogger(__name__)

_RESTART_SECONDS = 1.0


def supervised(name: str, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
    """Start `work`, and start it again whenever it raises. The task ends if `work` returns."""

    async def keep_running() -> None:
        while True:
            try:
                await work()
                return
            except Exception:
                report_failure(name)
            await asyncio.sleep(_RESTART_SECONDS)

    TASK_FAILURES.labels(name)  # a series that is absent until its first event has no rate for it
    # An empty context, so that it is not logged and traced as the current request's.
    return asyncio.create_task(keep_running(), name=name, context=Context())


def report_failure(name: str) -> None:
    """Log and count the exception that is being handled, for a task that goes on after it."""
    logger.exception("the background task %r failed", name)
    TASK_FAILURES.labels(name).inc()
