"""How every service starts, reports its health and drains."""

import asyncio
import gc
import logging
import os
import resource
import signal
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from dataclasses import dataclass, field
from functools import partial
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
from mmstitch.runtime.rpc.public import PublicInterceptor
from mmstitch.runtime.supervision import supervised
from mmstitch.runtime.telemetry.logs import start_logging
from mmstitch.runtime.telemetry.metrics import READY
from mmstitch.runtime.telemetry.monitor import monitoring
from mmstitch.runtime.telemetry.tracing import start_tracing
from mmstitch.runtime.tls import Tls, server_context, server_credentials, tls_from_flags
from mmstitch.settings import Limits, ServerSettings

logger = logging.getLogger(__name__)

_HEALTH_PERIOD_SECONDS = 0.1
_MAX_CONNECTIONS = 16_384
_BACKLOG = 4096  # Python's default, 128, drops connections that come in a burst
_OBJECTS_PER_COLLECTION = 20_000
_STATUS = health_pb2.HealthCheckResponse


@dataclass(frozen=True)
class Service:
    """A service that has loaded its model: all that `serving` needs to put it on a port."""

    descriptor: ServiceDescriptor
    register: Callable[[grpc.aio.Server], None]  # adds its servicer to a server
    admission: Admission
    health: Health
    max_prompt_bytes: int
    options: Sequence[tuple[str, int]] = ()  # for the gRPC server
    # The gateway's HTTP server, open for as long as the gRPC one. Leaving the context drains it.
    http_server: AbstractAsyncContextManager[Any] = field(default_factory=nullcontext)


def server_tls(settings: ServerSettings) -> Tls | None:
    return tls_from_flags(settings.tls_client_ca, settings.tls_cert, settings.tls_key)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int) -> socket.socket:
    """A listening TCP socket. Raises SetupError, with the cause, if the port cannot be bound."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0].lower()
        raise SetupError(f"cannot listen on {join_address(host, port)}: {cause}") from None
    # Its connections inherit this. Without it, a reply's body can wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def require_free(host: str, *ports: int | None) -> None:
    """Raise SetupError unless each port can be bound."""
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
            _tune_garbage_collector()
            stop = asyncio.Event()
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
            await stop.wait()

    start_logging(component, settings.log_level, settings.log_format)
    start_tracing(component)
    # While a model loads there is nothing to drain, so a signal exits at once. The default action
    # would not do: a container's first process gets only the signals that it has a handler for.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: os._exit(128 + number))
    keep_freed_memory()
    _raise_open_file_limit()
    uvloop.run(main())


def _tune_garbage_collector() -> None:
    """By default it would walk every module and open stream, many times a second under load."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)


def _raise_open_file_limit() -> None:
    """The usual soft limit is 1024, and each stream takes two sockets."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS reports a hard limit that it does not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def max_connections() -> int:
    """How many connections one port may have. The other descriptors stay for the service's own."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(soft // 3, _MAX_CONNECTIONS)


@asynccontextmanager
async def serving(
    service: Service, settings: ServerSettings, limits: Limits, port: int
) -> AsyncIterator[None]:
    """Answer calls. On leaving, report not ready, and finish the calls in flight."""
    public = PublicInterceptor()
    grpc_health = health.aio.HealthServicer()
    server = _create_server(service, limits, public)
    health_pb2_grpc.add_HealthServicer_to_server(grpc_health, server)
    address = join_address(settings.host, port)
    _bind(server, address, server_tls(settings))

    async with AsyncExitStack() as held:
        # A stack of its own, so that it can drain while the gRPC server does.
        http = await held.enter_async_context(AsyncExitStack())
        await http.enter_async_context(service.http_server)
        await server.start()
        service.health.beat()
        reporter = supervised("health", partial(_report_health, service, grpc_health))
        held.callback(reporter.cancel)
        if settings.monitor_port:
            listener = listen(settings.host, settings.monitor_port)
            held.enter_context(monitoring(listener, service.health.stuck, service.health.unready))
        logger.info("%s listens on %s", service.descriptor.full_name, address)
        try:
            yield
        finally:
            logger.info("shutting down")
            service.health.is_stopping = True
            await asyncio.sleep(settings.shutdown_delay_seconds)  # until routes to us are gone
            await grpc_health.enter_graceful_shutdown()
            asyncio.get_running_loop().call_later(_HEALTH_PERIOD_SECONDS, public.end_streams)
            await asyncio.gather(server.stop(settings.drain_seconds), http.aclose())


async def _report_health(service: Service, grpc_health: health.aio.HealthServicer) -> None:
    """Keep the heartbeat going, and publish each change of readiness.

    In gRPC's health service, the service's own name is readiness. The empty name is liveness, and
    is always serving.
    """
    was_ready = None
    while True:
        service.health.beat()
        is_ready = not service.health.unready()
        if is_ready != was_ready:
            status = _STATUS.SERVING if is_ready else _STATUS.NOT_SERVING
            await grpc_health.set(service.descriptor.full_name, status)
            READY.labels(service.admission.component).set(1 if is_ready else 0)
            was_ready = is_ready
        await asyncio.sleep(_HEALTH_PERIOD_SECONDS)


def _bind(server: grpc.aio.Server, address: str, tls: Tls | None) -> None:
    try:
        if tls:
            server.add_secure_port(address, server_credentials(tls))
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        raise SetupError(f"cannot listen on {address}") from None


def _create_server(service: Service, limits: Limits, public: PublicInterceptor) -> grpc.aio.Server:
    admission = AdmissionInterceptor(
        service.descriptor,
        service.admission,
        max_images=limits.max_request_images,
        max_prompt_bytes=service.max_prompt_bytes,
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
            # Sockets that say nothing are closed soon, and cannot take every descriptor.
            ("grpc.server_handshake_timeout_ms", 5_000),
            ("grpc.max_allowed_incoming_connections", max_connections()),
            # Past 1,000 calls in a burst, gRPC would cancel them, where admission gives a reason.
            ("grpc.server.max_pending_requests", _MAX_CONNECTIONS),
            ("grpc.server.max_pending_requests_hard_limit", _MAX_CONNECTIONS),
            *service.options,
        ],
    )
    service.register(server)
    names = [service.descriptor.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    return server
