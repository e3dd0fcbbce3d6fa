"""EncoderService over gRPC."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import mmstitch
from mmstitch.errors import InvalidRequestError, LimitExceededError
from mmstitch.images.intake import inspect
from mmstitch.model import Model
from mmstitch.prompt import parse_sha256
from mmstitch.serving import Service, require_free, serving
from mmstitch.settings import DEFAULT_NAMESPACE, EncoderSettings, Limits
from mmstitch.v1 import encoder_pb2 as pb
from mmstitch.v1 import encoder_pb2_grpc as rpc
from mmstitch.wire.calls import Context, answering
from mmstitch.wire.embeddings import chunks_of, dtype_to_proto, header_of
from mmstitch.wire.models import info_to_proto, require_expected
from mmstitch.wire.prompts import image_from_proto, size_to_proto
from mmstitch.wire.results import report_to_proto
from mmstitch_encoder.encoder import Encoder
from mmstitch_encoder.pipeline import Pipeline

_MOST_LOOKUPS = 1024


class EncoderServicer(rpc.EncoderServiceServicer):
    def __init__(self, encoder: Encoder, limits: Limits) -> None:
        self._encoder = encoder
        self._info = encoder.pipeline.model.info
        self._limits = limits

    async def Encode(
        self, request: pb.EncodeRequest, context: Context
    ) -> AsyncIterator[pb.EncodeResponse]:
        async with answering(context):
            require_expected(self._info.identity, request.expected_model, "encoder")
            image = await asyncio.to_thread(inspect, image_from_proto(request.image), self._limits)
            if image.sha256 is None:
                raise InvalidRequestError("the encoder needs an image's bytes or its hash")
            embedding, report = await self._encoder.embed(
                request.namespace or DEFAULT_NAMESPACE, image.sha256, image.upload
            )
            yield pb.EncodeResponse(report=report_to_proto(report))
            yield pb.EncodeResponse(header=header_of(embedding))
            for chunk in chunks_of(embedding):
                yield pb.EncodeResponse(chunk=chunk)

    async def Lookup(self, request: pb.LookupRequest, context: Context) -> pb.LookupResponse:
        async with answering(context):
            require_expected(self._info.identity, request.expected_model, "encoder")
            if len(request.sha256) > _MOST_LOOKUPS:
                raise LimitExceededError(f"one call looks up at most {_MOST_LOOKUPS} hashes")
            hashes = list(map(parse_sha256, request.sha256))
            sizes = await self._encoder.lookup(request.namespace or DEFAULT_NAMESPACE, hashes)
            return pb.LookupResponse(sizes={h: size_to_proto(size) for h, size in sizes.items()})

    async def GetInfo(
        self, request: pb.EncoderServiceGetInfoRequest, context: Context
    ) -> pb.EncoderServiceGetInfoResponse:
        pipeline = self._encoder.pipeline
        return pb.EncoderServiceGetInfoResponse(
            version=mmstitch.__version__,
            model=info_to_proto(self._info),
            fingerprint=pipeline.fingerprint,
            dtype=dtype_to_proto(pipeline.dtype),
            device=pipeline.device,
        )


@asynccontextmanager
async def running(settings: EncoderSettings) -> AsyncIterator[None]:
    require_free(settings.host, settings.port)
    pipeline = Pipeline(Model.open(settings), settings)
    if pipeline.device == "cuda":
        pipeline.warm_up()
    encoder = Encoder(pipeline, settings)
    service = Service(
        pb.DESCRIPTOR.services_by_name["EncoderService"].full_name,
        partial(rpc.add_EncoderServiceServicer_to_server, EncoderServicer(encoder, settings)),
    )
    try:
        async with serving(service, settings, settings.port, settings.max_request_bytes):
            yield
    finally:
        await encoder.cache.close()
