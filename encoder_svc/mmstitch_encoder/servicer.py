"""EncoderService over gRPC."""

import io
from collections.abc import Iterable

from cachetools import LRUCache

import mmstitch
from mmstitch.cache.keys import AliasKey, Key
from mmstitch.errors import InvalidRequestError
from mmstitch.media.intake import InspectedImage, check_limit, require_hash
from mmstitch.models.variants import Variant
from mmstitch.runtime.call import this_call
from mmstitch.runtime.inspector import Inspector
from mmstitch.runtime.rpc.interceptor import Context
from mmstitch.settings import DEFAULT_NAMESPACE, Limits
from mmstitch.types.prompt import Image, parse_sha256
from mmstitch.v1 import embedding_pb2
from mmstitch.v1 import encoder_pb2 as pb
from mmstitch.v1 import encoder_pb2_grpc as rpc
from mmstitch.wire.cache import stats_to_proto, status_to_proto
from mmstitch.wire.embeddings import chunks_of, dtype_to_proto, header_of
from mmstitch.wire.features import ALIASES, GET_OR_ENCODE, IMAGE_OPTIONS
from mmstitch.wire.models import info_to_proto, require_expected
from mmstitch.wire.prompts import image_from_proto
from mmstitch.wire.results import report_to_proto
from mmstitch_encoder.cache.policy import WritePolicy
from mmstitch_encoder.direct_server import DirectServer
from mmstitch_encoder.encoder import Encoder, EncodeResult
from mmstitch_encoder.fingerprint import variant_fingerprint

_ImageRequest = pb.EncodeRequest | pb.StoreRequest | pb.EncoderServiceWarmRequest
_AliasRequest = pb.SetAliasRequest | pb.GetAliasRequest
_Request = (
    _ImageRequest | _AliasRequest | pb.GetOrEncodeRequest | pb.LookupRequest | pb.EvictRequest
)

_RECENT_VARIANTS = 64


class EncoderServicer(rpc.EncoderServiceServicer):
    """Converts between protos and the `Encoder`. Encode and Store serve gateways of release 0.1."""

    def __init__(self, encoder: Encoder, limits: Limits, direct: DirectServer | None) -> None:
        self._encoder = encoder
        self._direct = direct
        self._info = encoder.pipeline.model.info
        self._fingerprint = encoder.pipeline.fingerprint
        self._variants = encoder.pipeline.model.variants
        # The namespaces and fingerprints of requests' own image options, for Evict.
        self._recent_variants: LRUCache[tuple[str, str], None] = LRUCache(_RECENT_VARIANTS)
        self._limits = limits
        self._inspector = Inspector(limits, encoder.quarantine)

    async def GetOrEncode(  # type: ignore[override]
        self, request: pb.GetOrEncodeRequest, context: Context
    ) -> None:
        """`request` is the stream's first message, with the hash. Later ones bring the file."""
        namespace = self._namespace(request)
        variant = self._variants.of(request.image_options)
        key = self._key(namespace, variant, request.image.sha256)
        if variant.overrides:
            self._recent_variants[namespace, key.fingerprint] = None

        async def fetch_upload() -> InspectedImage | None:
            if not request.file_bytes:
                return None
            self._encoder.quarantine.check(key.namespace, key.sha256)
            file = await self._receive_file(request.file_bytes, context)
            return await self._inspector.inspect(Image(file, sha256=key.sha256), key.namespace)

        policy = WritePolicy.RETURN_ROWS
        if request.leave_in_redis:
            is_direct = request.allow_direct_fetch and self._direct
            policy = WritePolicy.OFFER_DIRECT if is_direct else WritePolicy.WAIT_FOR_REDIS
        result = await self._encoder.get_or_encode(key, variant, policy, fetch_upload)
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
        policy = WritePolicy.WARM_EVICTING if request.allow_eviction else WritePolicy.WARM
        result = await self._get_or_encode(request, policy)
        return pb.EncoderServiceWarmResponse(report=report_to_proto(result.report))

    async def Lookup(self, request: pb.LookupRequest, context: Context) -> pb.LookupResponse:
        namespace = self._namespace(request)
        variant = self._variants.of(request.image_options)
        sent = list(map(image_from_proto, request.images))
        statuses = []
        for image in await self._inspector.inspect_all(sent, namespace):
            key = self._key(namespace, variant, require_hash(image))
            status = await self._encoder.lookup(key, variant, image.size, request.always_ask_redis)
            statuses.append(status)
        return pb.LookupResponse(images=map(status_to_proto, statuses))

    async def Evict(self, request: pb.EvictRequest, context: Context) -> pb.EvictResponse:
        namespace = self._namespace(request)
        keys = []
        for fingerprint in self._fingerprints_in(namespace):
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
        return pb.EncoderServiceGetInfoResponse(
            version=mmstitch.__version__,
            model=info_to_proto(self._info),
            fingerprint=pipeline.fingerprint,
            dtype=dtype_to_proto(pipeline.dtype),
            device=pipeline.device,
            features=[GET_OR_ENCODE, IMAGE_OPTIONS, ALIASES],
        )

    async def _receive_file(self, size: int, context: Context) -> bytes:
        """Ask for the file of a GetOrEncode call, unless it would be refused once it is here."""
        check_limit(size, "bytes", self._limits.max_image_bytes, "--max-image-bytes")
        check_limit(size, "bytes", self._limits.max_request_bytes, "--max-request-bytes")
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

    def _key(self, namespace: str, variant: Variant, sha256: str) -> Key:
        fingerprint = variant_fingerprint(self._fingerprint, variant)
        return Key(namespace, fingerprint, parse_sha256(sha256))

    def _fingerprints_in(self, namespace: str) -> list[str]:
        """Those that an image may be cached under, as far as this encoder knows."""
        recent = [fingerprint for user, fingerprint in self._recent_variants if user == namespace]
        return [self._fingerprint, *recent]

    def _alias_key(self, request: _AliasRequest) -> AliasKey:
        namespace = self._namespace(request)
        return AliasKey(namespace, self._fingerprint, parse_sha256(request.name_sha256))

    async def _get_or_encode(self, request: _ImageRequest, policy: WritePolicy) -> EncodeResult:
        """For the calls whose one request holds the file, if the caller has it."""
        namespace = self._namespace(request)
        image = await self._inspector.inspect(image_from_proto(request.image), namespace)

        async def fetch_upload() -> InspectedImage | None:
            return image

        variant = self._variants.fleet
        key = self._key(namespace, variant, require_hash(image))
        return await self._encoder.get_or_encode(key, variant, policy, fetch_upload)


def _header_of(result: EncodeResult) -> embedding_pb2.EmbeddingHeader | None:
    return header_of(result.header) if result.header else None


def _chunks_of(result: EncodeResult) -> Iterable[embedding_pb2.EmbeddingChunk]:
    return () if result.rows is None else chunks_of(result.report.sha256, result.rows)
