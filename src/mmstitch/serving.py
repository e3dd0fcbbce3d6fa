"""How every service starts, reports its health and drains."""

import asyncio
import logging
import signal
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from mmstitch.errors import SetupError
from mmstitch.settings import ServerSettings

logger = logging.getLogger(__name__)

_HEALTH_PERIOD_SECONDS = 0.1
_STATUS = health_pb2.HealthCheckResponse


@dataclass(frozen=True)
class Service:
    """A loaded service."""

    name: str  # its full name in the protos
    register: Callable[[grpc.aio.Server], None]
    is_ready: Callable[[], bool] = lambda: True
    # Another listener, open for as long as the gRPC one. Leaving the context drains it.
    door: AbstractAsyncContextManager[Any] = field(default_factory=nullcontext)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0].lower()
        raise SetupError(f"cannot listen on {join_address(host, port)}: {cause}") from None


def require_free(host: str, *ports: int) -> None:
    """Fail now, and with the cause, rather than after a model has loaded."""
    for port in ports:
        listen(host, port).close()


def run_until_signal(running: AbstractAsyncContextManager[Any]) -> None:
    """Keep a service running until SIGTERM or SIGINT."""

    async def main() -> None:
        async with running:
            stop = asyncio.Event()
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
            await stop.wait()

    # While a model loads there is nothing to drain, and Ctrl-C should not wait for it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    asyncio.run(main())


@asynccontextmanager
async def serving(
    service: Service, settings: ServerSettings, port: int, message_bytes: int
) -> AsyncIterator[None]:
    """Answer calls. On leaving, report not ready, and finish the calls in flight."""
    server = grpc.aio.server(
        options=[
            ("grpc.max_receive_message_length", message_bytes),
            # By default gRPC shares a taken port with its holder, and says nothing.
            ("grpc.so_reuseport", 0),
            ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
        ]
    )
    service.register(server)
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = [service.name, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    address = join_address(settings.host, port)
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise SetupError(f"cannot listen on {address}") from None

    async def report_health() -> None:
        # The empty name is liveness, and always serving. The service's own name is readiness.
        reported = None
        while True:
            if (ready := service.is_ready()) != reported:
                await checks.set(service.name, _STATUS.SERVING if ready else _STATUS.NOT_SERVING)
                reported = ready
            await asyncio.sleep(_HEALTH_PERIOD_SECONDS)

    async with AsyncExitStack() as door:
        await door.enter_async_context(service.door)
        await server.start()
        reporter = asyncio.create_task(report_health())
        logger.info("%s listens on %s", service.name, address)
        try:
            yield
        finally:
            reporter.cancel()
            await checks.enter_graceful_shutdown()
            await asyncio.gather(server.stop(settings.drain_seconds), door.aclose())
