"""Runs uvicorn inside the gateway's event loop."""

import asyncio
import math
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from fastapi import FastAPI

from mmstitch.runtime.serving import listen, max_connections, server_tls
from mmstitch.runtime.supervision import supervised
from mmstitch.runtime.tls import server_context
from mmstitch.settings import ServerSettings
from mmstitch_gateway.frontends.http.connections import IDLE_SECONDS, Connections, HttpProtocol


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
        ws="none",
        proxy_headers=False,
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=math.ceil(settings.drain_seconds) + 2,
    )
    config.load()
    server = _EmbeddedUvicorn(config)

    def make_protocol() -> HttpProtocol:
        return HttpProtocol(connections, server, settings.transfer_timeout_seconds)

    tls = server_tls(settings)
    connections = Connections(
        listen(settings.host, settings.port),
        make_protocol,
        tls=server_context(tls) if tls else None,
        limit=max_connections(),
    )
    # It listens on no socket itself. It keeps the Date header current, and drains.
    running = supervised("HTTP server", lambda: server.serve(sockets=[]))
    connections.start()
    try:
        yield
    finally:
        connections.stop()
        server.should_exit = True
        await asyncio.wait([running], timeout=settings.drain_seconds)
        drain_expired.set()
        await running
