"""How every service starts, reports its health and drains."""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    nullcontext,
)
from dataclasses import dataclass, field
from typing import Any

import grpc
import uvloop
from google.protobuf.descriptor import ServiceDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from mmstitch.errors import SetupError
from mmstitch.memory.allocator import keep_freed_memory
from mmstitch.runtime.admission import Admission
from mmstitch.runtime.health import Health
from mmstitch.runtime.rpc.interceptor import AdmissionInterceptor
from mmstitch.runtime.rpc.public import PublicGuard
from mmstitch.runtime.telemetry.logs import start_logging
from mmstitch.runtime.telemetry.metrics import READY
from mmstitch.runtime.telemetry.monitor import monitoring
from mmstitch.runtime.telemetry.tracing import start_tracing
from mmstitch.runtime.tls import Tls, server_context, server_credentials, tls_from_flags
from mmstitch.settings import Limits, ServerSettings

logger = logging.getLogger(__name__)

_HEALTH_PERIOD_SECONDS = 0.1
_STATUS = health_pb2.HealthCheckResponse


@dataclass(frozen=True)
class Service:
    """A loaded service."""

    descriptor: ServiceDescriptor
    register: Callable[[grpc.aio.Server], None]
    admission: Admission
    health: Health
    most_prompt_bytes: int
    options: Sequence[tuple[str, int]] = ()  # for gRPC
    # Another listener, open for as long as the gRPC one. Leaving the context drains it.
    door: AbstractAsyncContextManager[Any] = field(default_factory=nullcontext)


def server_tls(settings: ServerSettings) -> Tls | None:
    return tls_from_flags(settings.tls_client_ca, settings.tls_cert, settings.tls_key)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0].lower()
        raise SetupError(f"cannot listen on {join_address(host, port)}: {cause}") from None
    # Its connections inherit this. Without it, a reply's body can wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def require_free(host: str, *ports: int | None) -> None:
    with ExitStack() as held:  # all at once, so that one port given twice shows too
        for port in filter(None, ports):
            held.enter_context(listen(host, port))


def check_can_serve(settings: ServerSettings, *more_ports: int | None) -> None:
    """Fail now, and with the cause, rather than after a model has loaded."""
    require_free(settings.host, settings.port, settings.monitor_port, *more_ports)
    if tls := server_tls(settings):
        server_context(tls)


def run_until_signal(
    component: str, settings: ServerSettings, running: AbstractAsyncContextManager[Any]
) -> None:
    """Keep a service running until SIGTERM or SIGINT."""

    async def main() -> None:
        async with running:
            stop = asyncio.Event()
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
            await stop.wait()

    start_logging(component, settings.log_level, settings.log_format)
    start_tracing(component)
    # While a model loads there is nothing to drain, and a signal should not wait for it. As a
    # container's first process, we would not even get one whose action is the default.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os._exit(128 + number))
    keep_freed_memory()
    uvloop.run(main())


@asynccontextmanager
async def serving(
    service: Service, settings: ServerSettings, limits: Limits, port: int
) -> AsyncIterator[None]:
    """Answer calls. On leaving, report not ready, and finish the calls in flight."""
    public, checks = PublicGuard(), health.aio.HealthServicer()
    server = _server(service, limits, public)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    address, name = join_address(settings.host, port), service.descriptor.full_name
    try:
        if tls := server_tls(settings):
            server.add_secure_port(address, server_credentials(tls))
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        raise SetupError(f"cannot listen on {address}") from None

    async def report_health() -> None:
        # The empty name is liveness, and always serving. The service's own name is readiness.
        reported = None
        while True:
            service.health.beat()
            if (ready := not service.health.unready()) != reported:
                await checks.set(name, _STATUS.SERVING if ready else _STATUS.NOT_SERVING)
                READY.labels(service.admission.component).set(reported := ready)
            await asyncio.sleep(_HEALTH_PERIOD_SECONDS)

    async with AsyncExitStack() as held:
        door = await held.enter_async_context(AsyncExitStack())
        await door.enter_async_context(service.door)
        await server.start()
        service.health.beat()
        held.callback(asyncio.create_task(report_health()).cancel)
        if settings.monitor_port:
            listener = listen(settings.host, settings.monitor_port)
            held.enter_context(monitoring(listener, service.health.stuck, service.health.unready))
        logger.info("%s listens on %s", name, address)
        try:
            yield
        finally:
            logger.info("shutting down")
            service.health.is_stopping = True
            await asyncio.sleep(settings.shutdown_delay_seconds)  # until routes to us are gone
            await checks.enter_graceful_shutdown()
            asyncio.get_running_loop().call_later(_HEALTH_PERIOD_SECONDS, public.end_streams)
            await asyncio.gather(server.stop(settings.drain_seconds), door.aclose())


def _server(service: Service, limits: Limits, public: PublicGuard) -> grpc.aio.Server:
    admission = AdmissionInterceptor(
        service.descriptor,
        service.admission,
        max_images=limits.max_request_images,
        max_prompt_bytes=service.most_prompt_bytes,
    )
    server = grpc.aio.server(
        interceptors=[admission, public],
        options=[
            ("grpc.max_receive_message_length", limits.max_request_bytes),
            # By default gRPC shares a taken port with its holder, and says nothing.
            ("grpc.so_reuseport", 0),
            ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
            ("grpc.keepalive_permit_without_calls", 1),
            # A caller that vanished would otherwise hold its embeddings for two hours.
            ("grpc.keepalive_time_ms", 60_000),
            *service.options,
        ],
    )
    service.register(server)
    names = [service.descriptor.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    return server
