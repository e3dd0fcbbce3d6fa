"""Runs uvicorn inside the gateway's event loop."""

import asyncio
import math
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from fastapi import FastAPI

from mmstitch.runtime.serving import listen, server_tls
from mmstitch.runtime.tls import server_context
from mmstitch.settings import ServerSettings


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they belong to `mmstitch.runtime.serving.run_until_signal`


@asynccontextmanager
async def serving_http(
    app: FastAPI, settings: ServerSettings, cutoff: asyncio.Event
) -> AsyncIterator[None]:
    """On leaving, `cutoff` tells the requests that outlast the drain to end with an error."""
    config = uvicorn.Config(
        app,
        http="h11",  # httptools, if installed, would take headers of any size
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        # Longer than the idle time of common load balancers, so that they close first.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=math.ceil(settings.drain_seconds) + 2,
    )
    config.load()
    if tls := server_tls(settings):
        config.ssl = server_context(tls)
    server = _Server(config)
    running = asyncio.create_task(server.serve([listen(settings.host, settings.port)]))
    try:
        yield
    finally:
        server.should_exit = True
        await asyncio.wait([running], timeout=settings.drain_seconds)
        cutoff.set()
        await running
