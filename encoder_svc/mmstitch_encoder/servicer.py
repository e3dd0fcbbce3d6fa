"""EncoderService over gRPC."""

import io
from collections.abc import Iterable, Mapping
from contextlib import suppress

from cachetools import LRUCache

import mmstitch
from mmstitch.cache.keys import AliasKey, Key
from mmstitch.errors import InvalidRequestError, UnsupportedError
from mmstitch.media.intake import InspectedFile, check_limit, check_size, require_hash
from mmstitch.models.video_variants import VideoVariant
from mmstitch.runtime.batches import results_or_errors
from mmstitch.runtime.call import this_call
from mmstitch.runtime.inspector import Inspector
from mmstitch.runtime.rpc.interceptor import Context
from mmstitch.runtime.video_planner import check_scan
from mmstitch.settings import DEFAULT_NAMESPACE, EncoderSettings, Limits
from mmstitch.types.cache_reports import CacheStatus
from mmstitch.types.layout import Size
from mmstitch.types.prompt import Image, Video, parse_sha256
from mmstitch.types.results import ImageReport
from mmstitch.v1 import embedding_pb2, video_pb2
from mmstitch.v1 import encoder_pb2 as pb
from mmstitch.v1 import encoder_pb2_grpc as rpc
from mmstitch.wire.cache import stats_to_proto, status_to_proto
from mmstitch.wire.embeddings import chunks_of, dtype_to_proto, header_of
from mmstitch.wire.features import ALIASES, GET_OR_ENCODE, IMAGE_OPTIONS, STORE, VIDEO, WARM_BATCH
from mmstitch.wire.models import info_to_proto, require_expected
from mmstitch.wire.prompts import image_from_proto
from mmstitch.wire.results import report_to_proto
from mmstitch.wire.videos import plan_from_proto, plan_of, video_from_proto
from mmstitch.wire.warm_batch import check_batch_size, result_to_proto
from mmstitch_encoder.cache.policy import WritePolicy
from mmstitch_encoder.direct_server import DirectServer
from mmstitch_encoder.encoder import Encoder, EncodeResult, FetchUpload
from mmstitch_encoder.fingerprint import variant_fingerprint
from mmstitch_encoder.layouts import MediaVariant
from mmstitch_encoder.video_intake import VideoIntake

_ImageRequest = pb.EncodeRequest | pb.StoreRequest | pb.EncoderServiceWarmRequest
_AliasRequest = pb.SetAliasRequest | pb.GetAliasRequest
_Request = (
    _ImageRequest
    | _AliasRequest
    | pb.GetOrEncodeRequest
    | pb.EncoderServiceWarmBatchRequest
    | pb.LookupRequest
    | pb.EvictRequest
)

_RECENT_VARIANTS = 64


class EncoderServicer(rpc.EncoderServiceServicer):
    """Converts between protos and the `Encoder`. Encode and Store serve gateways of release 0.1."""

    def __init__(
        self, encoder: Encoder, settings: EncoderSettings, direct: DirectServer | None
    ) -> None:
        self._encoder = encoder
        self._direct = direct
        self._info = encoder.pipeline.model.info
        self._fingerprint = encoder.pipeline.fingerprint
        self._variants = encoder.pipeline.model.variants
        # The namespaces and fingerprints of requests' own options, for Evict.
        self._recent_variants: LRUCache[tuple[str, str], None] = LRUCache(_RECENT_VARIANTS)
        self._limits = settings.limits
        self._inspector = Inspector(settings.limits, encoder.quarantine)
        self._videos = VideoIntake(encoder.pipeline.model, settings, encoder.quarantine)

    async def GetOrEncode(  # type: ignore[override]
        self, request: pb.GetOrEncodeRequest, context: Context
    ) -> None:
        """`request` is the stream's first message, with the hash. Later ones bring the file."""
        namespace = self._namespace(request)
        plan = plan_from_proto(request.video_plan) if request.HasField("video_plan") else None
        variant: MediaVariant = self._variants.of(request.image_options)
        if plan:
            variant = await self._videos.variant(request.video_options, plan)
        key = self._key(namespace, variant, request.image.sha256)

        async def fetch_upload() -> InspectedFile | None:
            if not request.file_bytes:
                return None
            self._encoder.quarantine.check(namespace, key.sha256)
            if isinstance(variant, VideoVariant):
                self._videos.check_bytes(request.file_bytes)
                video = Video(await self._receive_file(request.file_bytes, context), key.sha256)
                return await self._videos.inspect(video, variant, plan, namespace)
            self._check_image_bytes(request.file_bytes)
            image = Image(await self._receive_file(request.file_bytes, context), key.sha256)
            return await self._inspector.inspect(image, namespace)

        policy = WritePolicy.RETURN_ROWS
        if request.leave_in_redis:
            is_direct = request.allow_direct_fetch and self._direct
            policy = WritePolicy.OFFER_DIRECT if is_direct else WritePolicy.WAIT_FOR_REDIS
        size = image_from_proto(request.image).size if request.file_bytes else None
        result = await self._serve(key, variant, policy, fetch_upload, size)
        check_scan(plan, result.video)
        response = pb.GetOrEncodeResponse(
            report=report_to_proto(result.report), header=_header_of(result)
        )
        if self._direct and result.needs_direct_fetch:
            response.direct_fetch.port = self._direct.port
            response.direct_fetch.token = self._direct.token_for(str(key))
        await context.write(response)
        for chunk in _chunks_of(result):
            await context.write(pb.GetOrEncodeResponse(chunk=chunk))

    async def Encode(  # type: ignore[override]
        self, request: pb.EncodeRequest, context: Context
    ) -> None:
        result = await self._get_or_encode(request, WritePolicy.RETURN_ROWS)
        await context.write(pb.EncodeResponse(report=report_to_proto(result.report)))
        await context.write(pb.EncodeResponse(header=_header_of(result)))
        for chunk in _chunks_of(result):
            await context.write(pb.EncodeResponse(chunk=chunk))

    async def Store(self, request: pb.StoreRequest, context: Context) -> pb.StoreResponse:
        result = await self._get_or_encode(request, WritePolicy.WAIT_FOR_REDIS)
        return pb.StoreResponse(report=report_to_proto(result.report), header=_header_of(result))

    async def Warm(
        self, request: pb.EncoderServiceWarmRequest, context: Context
    ) -> pb.EncoderServiceWarmResponse:
        if request.HasField("video"):
            this_call().request_bytes.give_way()
        policy = WritePolicy.WARM_EVICTING if request.allow_eviction else WritePolicy.WARM
        result = await self._get_or_encode(request, policy)
        return pb.EncoderServiceWarmResponse(report=report_to_proto(result.report))

    async def WarmBatch(
        self, request: pb.EncoderServiceWarmBatchRequest, context: Context
    ) -> pb.EncoderServiceWarmBatchResponse:
        check_batch_size(request.images)
        namespace = self._namespace(request)
        policy = WritePolicy.WARM_EVICTING if request.allow_eviction else WritePolicy.WARM
        callers_limits = Limits(
            max_image_pixels=request.max_image_pixels or self._limits.max_image_pixels,
            max_image_side=request.max_image_side or self._limits.max_image_side,
        )

        async def warm(image: Image) -> ImageReport:
            upload = await self._inspector.inspect(image, namespace, is_live=False)
            if upload.size:
                check_size(upload.size, callers_limits)
            result = await self._serve_upload(namespace, self._variants.fleet, policy, upload)
            return result.report

        results = await results_or_errors(warm, list(map(image_from_proto, request.images)))
        return pb.EncoderServiceWarmBatchResponse(results=map(result_to_proto, results))

    async def Lookup(self, request: pb.LookupRequest, context: Context) -> pb.LookupResponse:
        namespace = self._namespace(request)
        variant = self._variants.of(request.image_options)
        sent = list(map(image_from_proto, request.images))
        statuses = []
        for image in await self._inspector.inspect_all(sent, namespace):
            key = self._key(namespace, variant, require_hash(image))
            status = await self._encoder.finder.lookup(
                key, variant, image.size, request.always_ask_redis
            )
            statuses.append(status)
        limit = self._limits.max_request_images
        check_limit(len(request.videos), "videos", limit, "--max-request-images")
        videos = [await self._lookup_video(request, video) for video in request.videos]
        return pb.LookupResponse(
            images=map(status_to_proto, statuses), videos=map(status_to_proto, videos)
        )

    async def Evict(self, request: pb.EvictRequest, context: Context) -> pb.EvictResponse:
        namespace = self._namespace(request)
        keys = []
        for fingerprint in await self._fingerprints_in(namespace, request.video_options):
            keys += [Key(namespace, fingerprint, parse_sha256(image)) for image in request.sha256]
        for tile in request.tile_sha256:
            keys.append(Key(namespace, self._fingerprint, parse_sha256(tile), is_tile=True))
        removed, their_tiles = await self._encoder.evict(keys)
        return pb.EvictResponse(removed_sha256=dict.fromkeys(removed), tile_sha256=their_tiles)

    async def SetAlias(self, request: pb.SetAliasRequest, context: Context) -> pb.SetAliasResponse:
        key = self._alias_key(request)
        await self._encoder.cache.aliases.put(key, parse_sha256(request.sha256))
        return pb.SetAliasResponse()

    async def GetAlias(self, request: pb.GetAliasRequest, context: Context) -> pb.GetAliasResponse:
        sha256 = await self._encoder.cache.aliases.get(self._alias_key(request))
        return pb.GetAliasResponse(sha256=sha256 or "")

    async def GetStats(self, request: pb.GetStatsRequest, context: Context) -> pb.GetStatsResponse:
        return pb.GetStatsResponse(stats=stats_to_proto(await self._encoder.stats()))

    async def GetInfo(
        self, request: pb.EncoderServiceGetInfoRequest, context: Context
    ) -> pb.EncoderServiceGetInfoResponse:
        pipeline = self._encoder.pipeline
        features = [GET_OR_ENCODE, IMAGE_OPTIONS, ALIASES, WARM_BATCH]
        if self._videos.takes_video:
            features.append(VIDEO)
        if self._encoder.cache.store:
            features.append(STORE)
        return pb.EncoderServiceGetInfoResponse(
            version=mmstitch.__version__,
            model=info_to_proto(self._info),
            fingerprint=pipeline.fingerprint,
            dtype=dtype_to_proto(pipeline.dtype),
            device=pipeline.device,
            features=features,
        )

    def _check_image_bytes(self, size: int) -> None:
        check_limit(size, "bytes", self._limits.max_image_bytes, "--max-image-bytes")
        check_limit(size, "bytes", self._limits.max_request_bytes, "--max-request-bytes")

    async def _receive_file(self, size: int, context: Context) -> bytes:
        """Ask for the file of a GetOrEncode call, if there is room for it."""
        this_call().request_bytes.require_room(size)
        await context.write(pb.GetOrEncodeResponse(wants_file=True))
        file = io.BytesIO()
        while file.tell() < size:
            part: pb.GetOrEncodeRequest = await context.read()
            if not file.write(part.image.data):
                raise InvalidRequestError("a message of the upload has no data")
        return file.getvalue()

    def _namespace(self, request: _Request) -> str:
        """Raises if the request is for another model."""
        require_expected(self._info.identity, request.expected_model, "encoder")
        return request.namespace or DEFAULT_NAMESPACE

    def _key(self, namespace: str, variant: MediaVariant, sha256: str) -> Key:
        if isinstance(variant, VideoVariant):
            fingerprint = self._encoder.videos.fingerprint(variant)
        else:
            fingerprint = variant_fingerprint(self._fingerprint, variant)
        return Key(namespace, fingerprint, parse_sha256(sha256))

    async def _fingerprints_in(self, namespace: str, video_options: Mapping[str, str]) -> list[str]:
        """Those that a file may be cached under, as far as this encoder knows."""
        known = [self._fingerprint]
        if self._videos.takes_video:
            for options in ({}, video_options):
                with suppress(UnsupportedError):  # then it has cached no video
                    variant = await self._videos.variant(options, plan=None)
                    known.append(self._encoder.videos.fingerprint(variant))
        known += [fingerprint for user, fingerprint in self._recent_variants if user == namespace]
        return list(dict.fromkeys(known))

    def _alias_key(self, request: _AliasRequest) -> AliasKey:
        namespace = self._namespace(request)
        return AliasKey(namespace, self._fingerprint, parse_sha256(request.name_sha256))

    async def _get_or_encode(self, request: _ImageRequest, policy: WritePolicy) -> EncodeResult:
        """For the calls whose one request holds the file, if the caller has it."""
        namespace = self._namespace(request)
        variant: MediaVariant
        upload: InspectedFile
        plan = None
        if isinstance(request, pb.StoreRequest) or not request.HasField("video"):
            variant = self._variants.fleet
            upload = await self._inspector.inspect(image_from_proto(request.image), namespace)
        elif request.HasField("image"):
            raise InvalidRequestError("give an image or a video, not both")
        else:
            plan = plan_of(request.video)
            variant = await self._videos.variant(request.video_options, plan)
            video = video_from_proto(request.video)
            upload = await self._videos.inspect(video, variant, plan, namespace)
        result = await self._serve_upload(namespace, variant, policy, upload)
        check_scan(plan, result.video)
        return result

    async def _serve_upload(
        self, namespace: str, variant: MediaVariant, policy: WritePolicy, upload: InspectedFile
    ) -> EncodeResult:
        async def fetch_upload() -> InspectedFile:
            return upload

        key = self._key(namespace, variant, require_hash(upload))
        size = upload.size if upload.data else None
        return await self._serve(key, variant, policy, fetch_upload, size)

    async def _serve(
        self,
        key: Key,
        variant: MediaVariant,
        policy: WritePolicy,
        fetch_upload: FetchUpload,
        size: Size | None,
    ) -> EncodeResult:
        if key.fingerprint != self._fingerprint:
            self._recent_variants[key.namespace, key.fingerprint] = None
        return await self._encoder.get_or_encode(key, variant, policy, fetch_upload, size)

    async def _lookup_video(self, request: pb.LookupRequest, sent: video_pb2.Video) -> CacheStatus:
        namespace = self._namespace(request)
        plan = plan_of(sent)
        variant = await self._videos.variant(request.video_options, plan)
        video = await self._videos.inspect(video_from_proto(sent), variant, plan, namespace)
        info = plan.video if plan else video.info
        key = self._key(namespace, variant, video.sha256)
        size = info.size if info else None
        return await self._encoder.finder.lookup(key, variant, size, request.always_ask_redis, info)


def _header_of(result: EncodeResult) -> embedding_pb2.EmbeddingHeader | None:
    return header_of(result.header) if result.header else None


def _chunks_of(result: EncodeResult) -> Iterable[embedding_pb2.EmbeddingChunk]:
    return () if result.rows is None else chunks_of(result.report.sha256, result.rows)
