"""Builds the encoder from its settings, and serves it."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from functools import partial

from mmstitch.media.workers import pool as media_workers
from mmstitch.models.model import Model
from mmstitch.runtime.admission import Admission
from mmstitch.runtime.health import Health
from mmstitch.runtime.serving import Service, check_can_serve, serving
from mmstitch.settings import EncoderSettings
from mmstitch.v1 import encoder_pb2 as pb
from mmstitch.v1 import encoder_pb2_grpc as rpc
from mmstitch_encoder.direct_server import DirectServer
from mmstitch_encoder.encoder import Encoder
from mmstitch_encoder.pipeline import Pipeline
from mmstitch_encoder.servicer import EncoderServicer

logger = logging.getLogger(__name__)

_MAX_OTHER_BYTES = 4 * 2**20  # of a request beside its images: hashes, and a namespace


@asynccontextmanager
async def running(settings: EncoderSettings) -> AsyncIterator[None]:
    """Load the tower and serve it, until the context is left."""
    check_can_serve(settings.server, settings.connector_port)
    pipeline = Pipeline(Model.open(settings.checkpoint), settings.pipeline)
    media_workers.prestart(pipeline.decoders)
    if pipeline.device == "cuda":
        pipeline.warm_up()
    encoder = Encoder(pipeline, settings)
    direct = _direct_server(encoder, settings)
    servicer = EncoderServicer(encoder, settings, direct)
    service = Service(
        descriptor=pb.DESCRIPTOR.services_by_name["EncoderService"],
        register=partial(rpc.add_EncoderServiceServicer_to_server, servicer),
        admission=Admission("encoder", settings.server),
        health=Health(),
        max_prompt_bytes=_MAX_OTHER_BYTES,
    )
    try:
        async with (
            direct.serving(settings.server.host) if direct else nullcontext(),
            serving(service, settings.server, settings.limits, settings.server.port),
        ):
            yield
    finally:
        await encoder.cache.close()


def _direct_server(encoder: Encoder, settings: EncoderSettings) -> DirectServer | None:
    if not settings.connector_port:
        return None
    if settings.server.tls_cert:
        logger.warning("not opening --connector-port: it has no TLS, and --tls-cert asks for TLS")
        return None
    return DirectServer(
        encoder.cache, settings.connector_port, settings.server.transfer_timeout_seconds
    )
