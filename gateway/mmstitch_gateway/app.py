"""Builds the gateway from its settings, and serves it."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from mmstitch.models.model import Model
from mmstitch.runtime.admission import Admission
from mmstitch.runtime.health import Health
from mmstitch.runtime.serving import Service, check_can_serve, serving
from mmstitch.settings import GatewaySettings
from mmstitch.v1 import gateway_pb2 as pb
from mmstitch.v1 import gateway_pb2_grpc as rpc
from mmstitch_gateway.backends import load_backend
from mmstitch_gateway.gateway import Gateway
from mmstitch_gateway.keys import Keys
from mmstitch_gateway.openai.completions import Completions
from mmstitch_gateway.openai.downloads import Downloader
from mmstitch_gateway.openai.routes import create_app
from mmstitch_gateway.openai.server import serving_http
from mmstitch_gateway.readiness import Readiness, require_compatible
from mmstitch_gateway.servicer import GatewayServicer

logger = logging.getLogger(__name__)

# A gRPC client looks a name up again only when a connection ends, and so finds new replicas.
_CONNECTION_AGE = ("grpc.max_connection_age_ms", 300_000)


@asynccontextmanager
async def running(settings: GatewaySettings) -> AsyncIterator[None]:
    check_can_serve(settings.server, settings.server.port + 1)
    if not (keys := Keys(settings.access)) and settings.server.host not in (
        "127.0.0.1",
        "::1",
        "localhost",
    ):
        logger.warning(
            "there are no --api-keys: whoever reaches %s is let in", settings.server.host
        )
    downloader = Downloader(settings.downloads, settings.limits)
    model = Model.open(settings.checkpoint)
    backend = load_backend(model, settings.llm)
    if backend:
        await require_compatible(backend)
    gateway = Gateway(model, backend, settings)
    readiness = Readiness(gateway.check_peers)
    cutoff = asyncio.Event()
    admission = Admission("gateway", settings.server, keys.authenticate)
    health = Health(lambda: readiness.problem)
    completions = Completions(gateway, admission, downloader, cutoff)
    service = Service(
        pb.DESCRIPTOR.services_by_name["GatewayService"],
        partial(rpc.add_GatewayServiceServicer_to_server, GatewayServicer(gateway)),
        admission,
        health,
        gateway.most_prompt_bytes,
        [_CONNECTION_AGE],
        serving_http(create_app(gateway, completions, admission, health), settings.server, cutoff),
    )
    watcher = asyncio.create_task(readiness.watch())
    try:
        async with serving(service, settings.server, settings.limits, settings.server.port + 1):
            yield
    finally:
        watcher.cancel()
        await asyncio.gather(gateway.close(), downloader.close())
        if backend:
            await backend.close()
