"""GatewayService over gRPC."""

import asyncio
from contextlib import aclosing

import mmstitch
from mmstitch.media.intake import check_limit, inspect, inspect_all, require_hash
from mmstitch.runtime.call import this_call
from mmstitch.runtime.rpc.interceptor import Context
from mmstitch.runtime.stopwatch import Stopwatch
from mmstitch.types.prompt import Image, Prompt, parse_sha256
from mmstitch.v1 import gateway_pb2 as pb
from mmstitch.v1 import gateway_pb2_grpc as rpc
from mmstitch.wire.cache import stats_to_proto, status_to_proto
from mmstitch.wire.embeddings import chunks_of, header_of
from mmstitch.wire.models import info_to_proto
from mmstitch.wire.prompts import image_from_proto, prompt_from_proto, sampling_from_proto
from mmstitch.wire.results import generated_to_proto, report_to_proto, tokenized_to_proto
from mmstitch_gateway.gateway import Gateway


class GatewayServicer(rpc.GatewayServiceServicer):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def Tokenize(
        self, request: pb.GatewayServiceTokenizeRequest, context: Context
    ) -> pb.GatewayServiceTokenizeResponse:
        watch = Stopwatch()
        prompt = await self._gateway.tokenize(*_inputs(request), watch)
        return pb.GatewayServiceTokenizeResponse(
            prompt=tokenized_to_proto(prompt), timings_ms=watch.timings_ms
        )

    # The streams are written, not yielded: gRPC does not close a generator whose caller has left,
    # and what it held would stay held until the garbage collector came by.

    async def Prepare(  # type: ignore[override]
        self, request: pb.PrepareRequest, context: Context
    ) -> None:
        async with self._gateway.prepare(*_inputs(request), Stopwatch()) as prepared:
            await context.write(pb.PrepareResponse(prompt=tokenized_to_proto(prepared.prompt)))
            for embedding in {e.sha256: e for e in prepared.embeddings}.values():
                await context.write(pb.PrepareResponse(header=header_of(embedding)))
                for chunk in chunks_of(embedding.sha256, embedding.data):
                    await context.write(pb.PrepareResponse(chunk=chunk))
            summary = pb.PrepareSummary(
                images=map(report_to_proto, prepared.images), timings_ms=prepared.timings_ms
            )
            await context.write(pb.PrepareResponse(summary=summary))

    async def Generate(  # type: ignore[override]
        self, request: pb.GenerateRequest, context: Context
    ) -> None:
        sampling = sampling_from_proto(request.sampling)
        events = self._gateway.generate(*_inputs(request), sampling, request.adapter or None)
        async with aclosing(events):
            async for event in events:
                await context.write(generated_to_proto(event))

    async def Warm(self, request: pb.WarmRequest, context: Context) -> pb.WarmResponse:
        if request.allow_eviction:
            this_call().caller.require_admin("warming that may evict others' entries")
        sent, limits = image_from_proto(request.image), self._gateway.settings.limits
        image = await asyncio.to_thread(inspect, sent, limits)
        report = await self._gateway.cache.warm(
            require_hash(image), image.data, request.allow_eviction
        )
        return pb.WarmResponse(report=report_to_proto(report))

    async def LookupCache(
        self, request: pb.LookupCacheRequest, context: Context
    ) -> pb.LookupCacheResponse:
        this_call().caller.require_admin("looking into the cache")
        sent, limits = list(map(image_from_proto, request.images)), self._gateway.settings.limits
        statuses = [
            await self._gateway.cache.lookup(require_hash(i), i.size, always_ask_redis=True)
            for i in await asyncio.to_thread(inspect_all, sent, limits)
        ]
        return pb.LookupCacheResponse(images=map(status_to_proto, statuses))

    async def EvictCache(
        self, request: pb.EvictCacheRequest, context: Context
    ) -> pb.EvictCacheResponse:
        this_call().caller.require_admin("removing from the cache")
        limit = self._gateway.settings.limits.max_request_images
        check_limit(len(request.sha256), "images", limit, "--max-request-images")
        eviction = await self._gateway.cache.evict(list(map(parse_sha256, request.sha256)))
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
        return pb.GatewayServiceGetInfoResponse(
            version=mmstitch.__version__,
            model=info_to_proto(self._gateway.info),
            backend=self._gateway.settings.llm.backend,
        )


def _inputs(
    request: pb.GatewayServiceTokenizeRequest | pb.PrepareRequest | pb.GenerateRequest,
) -> tuple[Prompt, list[Image]]:
    return prompt_from_proto(request.prompt), list(map(image_from_proto, request.images))
