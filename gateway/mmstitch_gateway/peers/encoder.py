"""The gateway's client of an encoder."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import grpc

from mmstitch.cache.direct import DirectSource
from mmstitch.errors import UnknownImageError
from mmstitch.models.variants import ImageOptions
from mmstitch.models.video_variants import VideoOptions
from mmstitch.runtime.rpc.channels import call_options, translate_rpc_errors
from mmstitch.runtime.rpc.streams import RequestWriter
from mmstitch.settings import Limits
from mmstitch.types.cache_reports import CacheStatus, ReplicaStats
from mmstitch.types.layout import Size
from mmstitch.types.model_info import ModelIdentity
from mmstitch.types.prompt import Image, Video
from mmstitch.types.results import Dtype, Embedding, EmbeddingHeader, ImageReport, WarmResult
from mmstitch.types.video import VideoPlan
from mmstitch.v1 import encoder_pb2 as pb
from mmstitch.v1 import encoder_pb2_grpc as rpc
from mmstitch.v1 import image_pb2
from mmstitch.wire.cache import stats_from_proto, status_from_proto
from mmstitch.wire.embeddings import EmbeddingAssembler, dtype_from_proto, header_from_proto
from mmstitch.wire.features import ALIASES, GET_OR_ENCODE, IMAGE_OPTIONS, VIDEO, WARM_BATCH
from mmstitch.wire.models import identity_from_proto
from mmstitch.wire.prompts import image_from_proto, image_to_proto
from mmstitch.wire.results import report_from_proto
from mmstitch.wire.videos import plan_to_proto, video_to_proto
from mmstitch.wire.warm_batch import results_from_proto
from mmstitch_gateway.peers.base import GrpcPeer
from mmstitch_gateway.stored_embedding import StoredEmbedding

# These calls go to every replica, and one that hangs must not hold up the report on the others.
_ADMIN_TIMEOUT_SECONDS = 15
# gRPC copies a message several times, and holds up the event loop meanwhile.
_UPLOAD_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class EvictedHashes:
    """What one replica removed: the hashes of images, and of their tiles."""

    images: list[str]
    tiles: list[str]


class _EncoderReply:
    """An encoder's reply about one image, collected from the messages of its stream."""

    report: ImageReport
    header: EmbeddingHeader | None = None
    assembler: EmbeddingAssembler
    direct_fetch: pb.DirectFetch | None = None

    def add(self, response: pb.GetOrEncodeResponse | pb.EncodeResponse | pb.StoreResponse) -> None:
        if response.HasField("report"):
            self.report = report_from_proto(response.report)
        if response.HasField("header"):
            self.header = header_from_proto(response.header)
            self.assembler = EmbeddingAssembler(response.header)
        if not isinstance(response, pb.StoreResponse) and response.HasField("chunk"):
            self.assembler.add(response.chunk)
        if isinstance(response, pb.GetOrEncodeResponse) and response.HasField("direct_fetch"):
            self.direct_fetch = response.direct_fetch


class EncoderPeer(GrpcPeer):
    """The client of one encoder replica."""

    service = "encoder"

    def __init__(self, address: str, channel: grpc.aio.Channel, identity: ModelIdentity) -> None:
        super().__init__(address, channel, identity)
        self._stub = rpc.EncoderServiceStub(channel)
        self.dtype = Dtype.FLOAT32  # of its embeddings, as of the last successful check

    async def check(self) -> None:
        """Raises unless it answers, and runs our model."""
        with translate_rpc_errors(self.name):
            response = await self._stub.GetInfo(pb.EncoderServiceGetInfoRequest())
        identity = identity_from_proto(response.model.identity)
        identity.require(self._identity, self.service)
        self.features = frozenset(response.features)
        self.dtype = dtype_from_proto(response.dtype)
        self.mark_healthy()

    async def lookup(
        self, namespace: str, image: Image, always_ask_redis: bool, options: ImageOptions
    ) -> CacheStatus:
        if options:
            self._require(IMAGE_OPTIONS)
        request = pb.LookupRequest(
            images=[image_to_proto(image)],
            namespace=namespace,
            expected_model=self._expected_model,
            always_ask_redis=always_ask_redis,
            image_options=options,
        )
        async with self._calling(has_work=lambda: False):
            response = await self._stub.Lookup(request, **call_options())
        return status_from_proto(response.images[0])

    async def lookup_video(
        self,
        namespace: str,
        sha256: str,
        plan: VideoPlan | None,
        options: VideoOptions,
        always_ask_redis: bool,
    ) -> CacheStatus:
        self._require(VIDEO)
        request = pb.LookupRequest(
            videos=[video_to_proto(Video(sha256=sha256), plan)],
            namespace=namespace,
            expected_model=self._expected_model,
            always_ask_redis=always_ask_redis,
            video_options=options,
        )
        async with self._calling(has_work=lambda: False):
            response = await self._stub.Lookup(request, **call_options())
        return status_from_proto(response.videos[0])

    async def warm(self, namespace: str, image: Image, allow_eviction: bool) -> ImageReport:
        request = pb.EncoderServiceWarmRequest(image=image_to_proto(image))
        return await self._warm(request, namespace, allow_eviction)

    async def warm_batch(
        self, namespace: str, images: Iterable[Image], allow_eviction: bool, limits: Limits
    ) -> list[WarmResult]:
        self._require(WARM_BATCH)
        request = pb.EncoderServiceWarmBatchRequest(
            images=map(image_to_proto, images),
            namespace=namespace,
            expected_model=self._expected_model,
            allow_eviction=allow_eviction,
            max_image_pixels=limits.max_image_pixels,
            max_image_side=limits.max_image_side,
        )
        async with self._calling():
            response = await self._stub.WarmBatch(request, **call_options())
        return results_from_proto(response.results, request.images)

    async def warm_video(
        self,
        namespace: str,
        video: Video,
        plan: VideoPlan | None,
        options: VideoOptions,
        allow_eviction: bool,
    ) -> ImageReport:
        self._require(VIDEO)
        request = pb.EncoderServiceWarmRequest(
            video=video_to_proto(video, plan), video_options=options
        )
        return await self._warm(request, namespace, allow_eviction)

    async def evict(
        self,
        namespace: str,
        images: Iterable[str],
        tiles: Iterable[str],
        video_options: VideoOptions,
    ) -> EvictedHashes:
        """Remove images, videos and tiles, each named by its hash."""
        request = pb.EvictRequest(
            sha256=images,
            tile_sha256=tiles,
            video_options=video_options if VIDEO in self.features else None,
            namespace=namespace,
            expected_model=self._expected_model,
        )
        async with self._calling():
            response = await self._stub.Evict(request, **call_options(_ADMIN_TIMEOUT_SECONDS))
        return EvictedHashes(images=list(response.removed_sha256), tiles=list(response.tile_sha256))

    async def set_alias(self, namespace: str, name_sha256: str, sha256: str) -> None:
        self._require(ALIASES)
        request = pb.SetAliasRequest(
            name_sha256=name_sha256,
            namespace=namespace,
            expected_model=self._expected_model,
            sha256=sha256,
        )
        async with self._calling(has_work=lambda: False):
            await self._stub.SetAlias(request, **call_options())

    async def get_alias(self, namespace: str, name_sha256: str) -> str | None:
        self._require(ALIASES)
        request = pb.GetAliasRequest(
            name_sha256=name_sha256, namespace=namespace, expected_model=self._expected_model
        )
        async with self._calling(has_work=lambda: False):
            response = await self._stub.GetAlias(request, **call_options())
        return response.sha256 or None

    async def stats(self) -> ReplicaStats:
        async with self._calling():
            response = await self._stub.GetStats(
                pb.GetStatsRequest(), **call_options(_ADMIN_TIMEOUT_SECONDS)
            )
        return replace(stats_from_proto(response.stats), address=self.address)

    async def get_embedding(
        self,
        namespace: str,
        sha256: str,
        file: bytes | None,
        options: ImageOptions | VideoOptions | None = None,
        plan: VideoPlan | None = None,
        size: Size | None = None,
    ) -> tuple[Embedding, ImageReport]:
        """An image's embedding, or with `plan` a video's. The file is uploaded only on a miss."""
        request = self._request(namespace, Image(sha256=sha256, size=size), options, plan)
        reply = await self._get_or_encode(request, file)
        embedding = await asyncio.to_thread(reply.assembler.finish)
        return embedding, reply.report

    async def get_reference(
        self,
        namespace: str,
        sha256: str,
        file: bytes | None,
        allow_direct: bool,
        options: ImageOptions | VideoOptions | None = None,
        plan: VideoPlan | None = None,
        size: Size | None = None,
    ) -> tuple[StoredEmbedding | None, ImageReport]:
        """A reference to an image's entry, for the connector. None if Redis refused the entry."""
        request = self._request(namespace, Image(sha256=sha256, size=size), options, plan)
        request.leave_in_redis = True
        request.allow_direct_fetch = allow_direct
        reply = await self._get_or_encode(request, file)
        if reply.header is None:
            return None, reply.report
        direct = None
        offer = reply.direct_fetch
        if offer:
            host = self.address.rpartition(":")[0].strip("[]")
            direct = DirectSource(host=host, port=offer.port, token=offer.token)
        return StoredEmbedding(**vars(reply.header), direct=direct), reply.report

    async def _warm(
        self, request: pb.EncoderServiceWarmRequest, namespace: str, allow_eviction: bool
    ) -> ImageReport:
        request.namespace = namespace
        request.expected_model.CopyFrom(self._expected_model)
        request.allow_eviction = allow_eviction
        async with self._calling():
            response = await self._stub.Warm(request, **call_options())
        return report_from_proto(response.report)

    def _request(
        self,
        namespace: str,
        image: Image,
        options: ImageOptions | VideoOptions | None,
        plan: VideoPlan | None,
    ) -> pb.GetOrEncodeRequest:
        request = pb.GetOrEncodeRequest(
            image=image_to_proto(image),
            namespace=namespace,
            expected_model=self._expected_model,
        )
        if plan:
            self._require(VIDEO)
            request.video_plan.CopyFrom(plan_to_proto(plan))
            request.video_options.update(options or {})
        elif options:
            self._require(IMAGE_OPTIONS)
            request.image_options.update(options)
        return request

    async def _get_or_encode(
        self, request: pb.GetOrEncodeRequest, file: bytes | None
    ) -> _EncoderReply:
        """Ask by hash. On a miss the encoder asks for the file, within the same call."""
        request.file_bytes = len(file or b"")
        if GET_OR_ENCODE not in self.features:
            return await self._in_two_calls(request, file)
        reply = _EncoderReply()
        call = self._stub.GetOrEncode(**call_options())
        requests = RequestWriter(call)
        wanted_file = False
        try:
            async with self._calling(has_work=lambda: wanted_file):
                await requests.write(request)
                async for response in call:
                    if response.wants_file and file:
                        wanted_file = True
                        await _upload(file, requests)
                    else:
                        reply.add(response)
        finally:
            call.cancel()
        return reply

    async def _in_two_calls(
        self, request: pb.GetOrEncodeRequest, file: bytes | None
    ) -> _EncoderReply:
        """For an encoder of release 0.1: ask by hash, and on a miss ask again with the file.

        An entry of another size is a miss. If the encoder reads the file at that size, it refuses.
        """
        size = image_from_proto(request.image).size if file else None
        try:
            reply = await self._encode_or_store(
                request, image_pb2.Image(sha256=request.image.sha256)
            )
            if not (size and reply.header and reply.header.image_size != size):
                return reply
        except UnknownImageError:
            if file is None:
                raise
        return await self._encode_or_store(request, image_to_proto(Image(file, size=size)))

    async def _encode_or_store(
        self, request: pb.GetOrEncodeRequest, image: image_pb2.Image
    ) -> _EncoderReply:
        reply = _EncoderReply()
        fields: dict[str, Any] = {
            "image": image,
            "namespace": request.namespace,
            "expected_model": request.expected_model,
        }
        async with self._calling():
            if request.leave_in_redis:
                reply.add(await self._stub.Store(pb.StoreRequest(**fields), **call_options()))
            else:
                async for response in self._stub.Encode(
                    pb.EncodeRequest(**fields), **call_options()
                ):
                    reply.add(response)
        return reply


async def _upload(file: bytes, requests: RequestWriter) -> None:
    for start in range(0, len(file), _UPLOAD_CHUNK_BYTES):
        request = pb.GetOrEncodeRequest()
        request.image.data = file[start : start + _UPLOAD_CHUNK_BYTES]
        await requests.write(request)
