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


class _EmbeddedUvicorn(uvicorn.Server):
    """A uvicorn server that leaves the process's signal handlers alone."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they belong to `mmstitch.runtime.serving.run_until_signal`


@asynccontextmanager
async def serving_http(
    app: FastAPI, settings: ServerSettings, drain_expired: asyncio.Event
) -> AsyncIterator[None]:
    """Serve `app`. On leaving, drain; `drain_expired` then tells the requests left to end."""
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
    tls = server_tls(settings)
    if tls:
        config.ssl = server_context(tls)
    server = _EmbeddedUvicorn(config)
    listener = listen(settings.host, settings.port)
    running = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await asyncio.wait([running], timeout=settings.drain_seconds)
        drain_expired.set()
        await running
