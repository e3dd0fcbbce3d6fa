"""GatewayService: converts protos to the core's types, and its results back."""

from contextlib import aclosing

import mmstitch
from mmstitch.errors import InvalidRequestError
from mmstitch.media.intake import check_limit, prefix_errors, require_hash, video_label
from mmstitch.runtime.call import this_call
from mmstitch.runtime.rpc.interceptor import Context
from mmstitch.runtime.stopwatch import Stopwatch
from mmstitch.types.prompt import Prompt, Video, parse_sha256
from mmstitch.v1 import gateway_pb2 as pb
from mmstitch.v1 import gateway_pb2_grpc as rpc
from mmstitch.v1 import video_pb2
from mmstitch.wire.cache import stats_to_proto, status_to_proto
from mmstitch.wire.embeddings import chunks_of, header_of
from mmstitch.wire.features import ADD_SPECIAL_TOKENS, TOOL_REFERENCES, VIDEO, WARM_BATCH
from mmstitch.wire.models import info_to_proto
from mmstitch.wire.prompts import image_from_proto, prompt_from_proto, sampling_from_proto
from mmstitch.wire.results import generated_to_proto, report_to_proto, tokenized_to_proto
from mmstitch.wire.videos import video_from_proto
from mmstitch.wire.warm_batch import check_batch_size, result_to_proto
from mmstitch_gateway.backends.request import GenerationOptions
from mmstitch_gateway.core.gateway import Gateway
from mmstitch_gateway.core.request_files import RequestFile, RequestImage, RequestVideo
from mmstitch_gateway.core.warming import warm_batch
from mmstitch_gateway.frontends.grpc.generation import deltas_and_summary


class GatewayServicer(rpc.GatewayServiceServicer):
    """The gateway's gRPC methods. gateway.proto documents each."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._limits = gateway.settings.limits

    async def Tokenize(
        self, request: pb.GatewayServiceTokenizeRequest, context: Context
    ) -> pb.GatewayServiceTokenizeResponse:
        watch = Stopwatch()
        prompt, files = _inputs(request)
        tokenized = await self._gateway.tokenize(prompt, files, watch)
        return pb.GatewayServiceTokenizeResponse(
            prompt=tokenized_to_proto(tokenized), timings_ms=watch.timings_ms
        )

    # The streams are written, not yielded: gRPC does not close a generator whose caller has left,
    # and what it held would stay held until the garbage collector came by.

    async def Prepare(  # type: ignore[override]
        self, request: pb.PrepareRequest, context: Context
    ) -> None:
        prompt, files = _inputs(request)
        del request  # it has a copy of each file
        async with self._gateway.prepare(prompt, files, Stopwatch()) as prepared:
            await context.write(pb.PrepareResponse(prompt=tokenized_to_proto(prepared.prompt)))
            distinct = {embedding.sha256: embedding for embedding in prepared.embeddings}
            for embedding in distinct.values():
                await context.write(pb.PrepareResponse(header=header_of(embedding)))
                for chunk in chunks_of(embedding.sha256, embedding.data):
                    await context.write(pb.PrepareResponse(chunk=chunk))
            summary = pb.PrepareSummary(
                images=map(report_to_proto, prepared.images),
                videos=map(report_to_proto, prepared.videos),
                timings_ms=prepared.timings_ms,
            )
            await context.write(pb.PrepareResponse(summary=summary))

    async def Generate(  # type: ignore[override]
        self, request: pb.GenerateRequest, context: Context
    ) -> None:
        options = GenerationOptions(
            sampling=sampling_from_proto(request.sampling),
            stream=True,
            model=request.adapter or None,
        )
        prompt, files = _inputs(request)
        del request  # it has a copy of each file
        events = deltas_and_summary(self._gateway.generate(prompt, files, options))
        async with aclosing(events):
            async for event in events:
                await context.write(generated_to_proto(event))

    async def Warm(self, request: pb.WarmRequest, context: Context) -> pb.WarmResponse:
        if request.allow_eviction:
            this_call().caller.require_admin("warming that may evict others' entries")
        namespace = this_call().caller.namespace
        intake = self._gateway.intake
        cache = self._gateway.cache
        if not request.HasField("video"):
            image = await intake.inspector.inspect(image_from_proto(request.image), namespace)
            report = await cache.warm(
                require_hash(image), image.data, request.allow_eviction, size=image.size
            )
        elif request.HasField("image"):
            raise InvalidRequestError("give an image or a video, not both")
        else:
            this_call().request_bytes.give_way()  # also for a hash, which saves the upload
            video, plan = await intake.inspect_video(_video(request.video), namespace)
            report = await cache.warm_video(video.sha256, video.data, plan, request.allow_eviction)
        return pb.WarmResponse(report=report_to_proto(report))

    async def WarmBatch(
        self, request: pb.WarmBatchRequest, context: Context
    ) -> pb.WarmBatchResponse:
        if request.allow_eviction:
            this_call().caller.require_admin("warming that may evict others' entries")
        check_batch_size(request.images)
        images = [image_from_proto(image) for image in request.images]
        results = await warm_batch(
            images,
            request.allow_eviction,
            inspector=self._gateway.intake.inspector,
            cache=self._gateway.cache,
            limits=self._limits,
        )
        return pb.WarmBatchResponse(results=map(result_to_proto, results))

    async def LookupCache(
        self, request: pb.LookupCacheRequest, context: Context
    ) -> pb.LookupCacheResponse:
        this_call().caller.require_admin("looking into the cache")
        limit = self._limits.max_request_images
        check_limit(len(request.videos), "videos", limit, "--max-request-images")
        namespace = this_call().caller.namespace
        intake = self._gateway.intake
        cache = self._gateway.cache
        response = pb.LookupCacheResponse()
        images = [image_from_proto(image) for image in request.images]
        for image in await intake.inspector.inspect_all(images, namespace):
            status = await cache.lookup(require_hash(image), image.size, always_ask_redis=True)
            response.images.append(status_to_proto(status))
        for index, sent in enumerate(request.videos):
            with prefix_errors(video_label(index)):
                video, plan = await intake.inspect_video(_video(sent), namespace)
            status = await cache.lookup_video(video.sha256, plan, always_ask_redis=True)
            response.videos.append(status_to_proto(status))
        return response

    async def EvictCache(
        self, request: pb.EvictCacheRequest, context: Context
    ) -> pb.EvictCacheResponse:
        this_call().caller.require_admin("removing from the cache")
        limit = self._limits.max_request_images
        check_limit(len(request.sha256), "images", limit, "--max-request-images")
        hashes = [parse_sha256(text) for text in request.sha256]
        eviction = await self._gateway.cache.evict(hashes)
        response = pb.EvictCacheResponse(removed_sha256=eviction.removed)
        for address, error in eviction.failures.items():
            response.failures.add(address=address, error=error)
        return response

    async def GetCacheStats(
        self, request: pb.GetCacheStatsRequest, context: Context
    ) -> pb.GetCacheStatsResponse:
        this_call().caller.require_admin("reading the cache's statistics")
        replicas = await self._gateway.cache.stats()
        return pb.GetCacheStatsResponse(replicas=map(stats_to_proto, replicas))

    async def GetInfo(
        self, request: pb.GatewayServiceGetInfoRequest, context: Context
    ) -> pb.GatewayServiceGetInfoResponse:
        features = [ADD_SPECIAL_TOKENS, TOOL_REFERENCES, WARM_BATCH]
        if self._gateway.intake.takes_video:
            features.append(VIDEO)
        return pb.GatewayServiceGetInfoResponse(
            version=mmstitch.__version__,
            model=info_to_proto(self._gateway.info),
            backend=self._gateway.settings.llm.backend,
            features=features,
        )


def _inputs(
    request: pb.GatewayServiceTokenizeRequest | pb.PrepareRequest | pb.GenerateRequest,
) -> tuple[Prompt, list[RequestFile]]:
    prompt = prompt_from_proto(request.prompt)
    images = [RequestImage(**vars(image_from_proto(image))) for image in request.images]
    videos = [RequestVideo(**vars(_video(video))) for video in request.videos]
    return prompt, [*images, *videos]


def _video(video: video_pb2.Video) -> Video:
    if video.HasField("plan"):
        raise InvalidRequestError("a gateway makes a video's plan itself; leave `plan` unset")
    return video_from_proto(video)
