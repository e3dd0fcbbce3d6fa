"""Builds the gateway from its settings, and serves it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import TypeVar

from mmstitch.media.workers import pool as media_workers
from mmstitch.models.model import Model
from mmstitch.runtime.admission import Admission
from mmstitch.runtime.health import Health
from mmstitch.runtime.rpc.channels import open_channel
from mmstitch.runtime.saturation import Saturation
from mmstitch.runtime.serving import Service, check_can_serve, serving
from mmstitch.runtime.supervision import supervised
from mmstitch.runtime.tls import Tls, channel_credentials, tls_from_flags
from mmstitch.settings import BackendSettings, GatewaySettings, PeerSettings
from mmstitch.v1 import gateway_pb2 as pb
from mmstitch.v1 import gateway_pb2_grpc as rpc
from mmstitch_gateway.backends.base import Backend
from mmstitch_gateway.backends.vllm.backend import VllmBackend
from mmstitch_gateway.backends.vllm.prompt_check import PromptCheck
from mmstitch_gateway.core.gateway import Gateway
from mmstitch_gateway.core.readiness import Readiness
from mmstitch_gateway.frontends.api_keys import ApiKeys
from mmstitch_gateway.frontends.grpc.servicer import GatewayServicer
from mmstitch_gateway.frontends.http.downloads import Downloader
from mmstitch_gateway.frontends.http.endpoint import EndpointContext
from mmstitch_gateway.frontends.http.routes import create_app
from mmstitch_gateway.frontends.http.server import serving_http
from mmstitch_gateway.peers.base import PEER_POLICY, GrpcPeer
from mmstitch_gateway.peers.encoder import EncoderPeer
from mmstitch_gateway.peers.pools import EncoderPool, TokenizerPool
from mmstitch_gateway.peers.tokenizer import TokenizerPeer
from mmstitch_gateway.replicas.members import PoolTarget

logger = logging.getLogger(__name__)

_Peer = TypeVar("_Peer", bound=GrpcPeer)

_LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")
# A gRPC client looks a name up again only when a connection ends, and so finds new replicas.
_CONNECTION_AGE = ("grpc.max_connection_age_ms", 300_000)


@asynccontextmanager
async def running(settings: GatewaySettings) -> AsyncIterator[None]:
    """Serve HTTP on the settings' port and gRPC on the next, until the context is left."""
    grpc_port = settings.server.port + 1
    check_can_serve(settings.server, grpc_port)
    keys = ApiKeys(settings.access)
    if not keys.are_required and settings.server.host not in _LOOPBACK_HOSTS:
        logger.warning(
            "there are no --api-keys: whoever reaches %s is let in", settings.server.host
        )

    media_workers.prestart(1)
    async with AsyncExitStack() as stack:
        downloader = Downloader(settings.downloads)
        stack.push_async_callback(downloader.close)
        gateway = await build_core(settings, stack)

        readiness = Readiness(gateway)
        stack.callback(supervised("readiness", readiness.watch).cancel)
        saturation = Saturation(settings.llm.max_loop_lag_seconds)
        admission = Admission("gateway", settings.server, keys.authenticate, saturation)
        watch_lag = partial(saturation.watch, admission.open_requests)
        stack.callback(supervised("saturation", watch_lag).cancel)
        if settings.llm.backend != "local":  # it would take the model's memory for requests'
            watch_memory = partial(admission.memory_guard.watch, gateway.held_bytes)
            stack.callback(supervised("memory guard", watch_memory).cancel)

        health = Health(lambda: readiness.problem)
        drain_expired = asyncio.Event()
        context = EndpointContext(gateway, admission, downloader, drain_expired)
        http_app = create_app(gateway, context, admission, health, settings.access.allowed_origins)
        service = Service(
            descriptor=pb.DESCRIPTOR.services_by_name["GatewayService"],
            register=partial(rpc.add_GatewayServiceServicer_to_server, GatewayServicer(gateway)),
            admission=admission,
            health=health,
            max_prompt_bytes=gateway.max_prompt_bytes,
            options=[_CONNECTION_AGE],
            http_server=serving_http(http_app, settings.server, drain_expired),
        )
        async with serving(service, settings.server, settings.limits, grpc_port):
            yield


async def build_core(settings: GatewaySettings, stack: AsyncExitStack) -> Gateway:
    """The core, with its backend and its pools of peers, which `stack` will close."""
    model = Model.open(settings.checkpoint)
    backend = _load_backend(model, settings.llm)
    if backend:
        stack.push_async_callback(backend.close)
        await backend.start()

    tls = _peer_tls(settings.peers)
    tokenizer_targets = _peer_targets(TokenizerPeer, settings.peers.tokenizer, model, tls)
    tokenizers = TokenizerPool(TokenizerPeer.service, tokenizer_targets, PEER_POLICY)
    encoder_targets = _peer_targets(EncoderPeer, settings.peers.encoder, model, tls)
    encoders = EncoderPool(EncoderPeer.service, encoder_targets, PEER_POLICY)
    for members in (tokenizers.members, encoders.members):
        stack.push_async_callback(members.close)
        await members.start()
    gateway = Gateway(model, settings, tokenizers=tokenizers, encoders=encoders, backend=backend)

    if isinstance(backend, VllmBackend):
        check = PromptCheck(backend.servers, gateway.tokenize_probe, model.identity.image_options)
        watch = partial(check.watch, can_tokenize=lambda: bool(tokenizers.healthy))
        stack.callback(supervised("prompt check", watch).cancel)
    return gateway


def _load_backend(model: Model, settings: BackendSettings) -> Backend | None:
    if settings.backend == "none":
        return None
    if settings.backend == "vllm":
        return VllmBackend(model, settings)
    from mmstitch_gateway.backends.local.backend import LocalBackend  # imports torch

    return LocalBackend(model, settings.dtype)


def _peer_tls(settings: PeerSettings) -> Tls | None:
    tls = tls_from_flags(settings.peer_tls_ca, settings.peer_tls_cert, settings.peer_tls_key)
    if tls:
        channel_credentials(tls)  # so that a bad file fails the start, not the first connection
    return tls


def _peer_targets(
    peer_class: type[_Peer], host_ports: Sequence[str], model: Model, tls: Tls | None
) -> list[PoolTarget[_Peer]]:
    def connect(host_port: str, address: str) -> _Peer:
        return peer_class(address, open_channel(address, tls, host_port), model.identity)

    return [PoolTarget(host_port, partial(connect, host_port)) for host_port in host_ports]
