"""The client of a gateway's gRPC port."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, Self, TypeVar
from urllib.parse import quote

import grpc

from mmstitch.client.inputs import (
    ImageLike,
    PromptLike,
    VideoLike,
    as_files,
    as_images,
    as_prompt,
    as_videos,
)
from mmstitch.client.newer_fields import start_call
from mmstitch.client.uploads import Uploads
from mmstitch.errors import IncompatibleError, MmstitchError, SetupError, UnsupportedError
from mmstitch.runtime.call import NAMESPACE_HEADER
from mmstitch.runtime.rpc.channels import open_channel, translate_rpc_errors
from mmstitch.runtime.telemetry.tracing import trace_headers
from mmstitch.runtime.tls import Tls
from mmstitch.settings import DEFAULT_GATEWAY
from mmstitch.types.cache_reports import CacheStatus, Eviction, ReplicaStats
from mmstitch.types.model_info import GatewayInfo
from mmstitch.types.prompt import Image, Sampling, Video
from mmstitch.types.results import (
    Answer,
    ImageReport,
    PreparedPrompt,
    Summary,
    TextDelta,
    TokenizedPrompt,
)
from mmstitch.v1 import gateway_pb2, gateway_pb2_grpc, prompt_pb2
from mmstitch.wire.cache import stats_from_proto, status_from_proto
from mmstitch.wire.embeddings import EmbeddingAssembler
from mmstitch.wire.features import VIDEO, WARM_BATCH, describe_lack, features_for
from mmstitch.wire.models import info_from_proto
from mmstitch.wire.prompts import image_to_proto, prompt_to_proto, sampling_to_proto
from mmstitch.wire.results import generated_from_proto, report_from_proto, tokenized_from_proto
from mmstitch.wire.videos import video_to_proto
from mmstitch.wire.warm_batch import results_from_proto

_Call = TypeVar("_Call", bound=grpc.aio.Call)
_Request = TypeVar("_Request")
_Response = TypeVar("_Response")


class AsyncClient:
    """The asyncio client of an mmstitch gateway.

    Create it inside the event loop that uses it. Failures are `mmstitch.errors` classes.
    Images and videos go by hash first, and only those that the cache lacks are uploaded.
    `timeout` bounds each call, in seconds, and passes down to the services behind the gateway.
    `namespace` chooses a part of the cache, which needs an admin key.
    """

    uploaded_bytes = 0  # of files, since the client was made

    def __init__(
        self,
        gateway: str = DEFAULT_GATEWAY,
        *,
        timeout: float | None = None,
        api_key: str | None = None,
        namespace: str | None = None,
        tls: Tls | None = None,
    ) -> None:
        self._peer = f"the gateway at {gateway}"
        self._timeout = timeout
        self._headers = {NAMESPACE_HEADER: quote(namespace, safe="")} if namespace else {}
        if api_key is not None:
            if not (api_key.isascii() and api_key.strip().isprintable()):
                raise SetupError("an API key is printable ASCII, because it travels in a header")
            self._headers["authorization"] = f"Bearer {api_key.strip()}"
        self._channel = open_channel(gateway, tls)
        self._stub = gateway_pb2_grpc.GatewayServiceStub(self._channel)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close()

    async def info(self) -> GatewayInfo:
        """The gateway's version, model, backend and features."""
        with translate_rpc_errors(self._peer):
            request = gateway_pb2.GatewayServiceGetInfoRequest()
            response = await self._stub.GetInfo(request, **self._call_options())
        return GatewayInfo(
            version=response.version,
            model=info_from_proto(response.model),
            backend=response.backend,
            features=tuple(response.features),
        )

    async def tokenize(
        self,
        prompt: PromptLike,
        images: Sequence[ImageLike] = (),
        *,
        videos: Sequence[VideoLike] = (),
    ) -> TokenizedPrompt:
        """Token IDs and placements. It caches nothing, so files are sent as they are."""
        image_files = await asyncio.to_thread(as_images, images)
        video_files = await asyncio.to_thread(as_videos, videos) if videos else []
        self._count_upload(sum(len(file.data or b"") for file in image_files))
        self._count_upload(sum(len(file.data or b"") for file in video_files))
        request = gateway_pb2.GatewayServiceTokenizeRequest(
            prompt=await self._prompt(prompt, images, videos),
            images=map(image_to_proto, image_files),
            videos=map(video_to_proto, video_files),
        )
        with translate_rpc_errors(self._peer):
            call = await self._start(self._stub.Tokenize, request)
            response = await call
        return tokenized_from_proto(response.prompt)

    async def prepare(
        self,
        prompt: PromptLike,
        images: Sequence[ImageLike] = (),
        *,
        videos: Sequence[VideoLike] = (),
    ) -> PreparedPrompt:
        """Token IDs, placements and embeddings, for an engine of your own."""
        request = partial(
            gateway_pb2.PrepareRequest, prompt=await self._prompt(prompt, images, videos)
        )
        assemblers: dict[str, EmbeddingAssembler] = {}
        async for response in self._hashes_first(self._stub.Prepare, request, images, videos):
            match response.WhichOneof("event"):
                case "prompt":
                    tokenized = tokenized_from_proto(response.prompt)
                case "header":
                    assemblers[response.header.sha256] = EmbeddingAssembler(response.header)
                case "chunk":
                    assemblers[response.chunk.sha256].add(response.chunk)
                case "summary":
                    summary = response.summary
        embeddings = {sha256: assembler.finish() for sha256, assembler in assemblers.items()}
        return PreparedPrompt(
            prompt=tokenized,
            embeddings=tuple(
                embeddings[report.sha256] for report in (*summary.images, *summary.videos)
            ),
            images=tuple(map(report_from_proto, summary.images)),
            videos=tuple(map(report_from_proto, summary.videos)),
            timings_ms=dict(summary.timings_ms),
        )

    async def stream(
        self,
        prompt: PromptLike,
        images: Sequence[ImageLike] = (),
        sampling: Sampling | None = None,
        *,
        adapter: str | None = None,
        videos: Sequence[VideoLike] = (),
    ) -> AsyncGenerator[TextDelta | Summary]:
        """The answer as it is written, then one Summary. Closing the stream ends the generation."""
        request = partial(
            gateway_pb2.GenerateRequest,
            prompt=await self._prompt(prompt, images, videos),
            sampling=sampling_to_proto(sampling or Sampling()),
            adapter=adapter or "",
        )
        responses = self._hashes_first(self._stub.Generate, request, images, videos)
        async with aclosing(responses):
            async for response in responses:
                if event := generated_from_proto(response):
                    yield event

    async def generate(
        self,
        prompt: PromptLike,
        images: Sequence[ImageLike] = (),
        sampling: Sampling | None = None,
        *,
        adapter: str | None = None,
        videos: Sequence[VideoLike] = (),
    ) -> Answer:
        """The whole answer. `adapter` names a LoRA adapter on the vLLM backend."""
        events = self.stream(prompt, images, sampling, videos=videos, adapter=adapter)
        return Answer.join([event async for event in events])

    async def warm(
        self, image: ImageLike | VideoLike, *, allow_eviction: bool = False
    ) -> ImageReport:
        """Make sure that Redis has an image or a video. It is uploaded only to be encoded."""
        _, uploads = await self._uploads_of([image])
        uploads.want_faxes()
        while True:
            request = gateway_pb2.WarmRequest(
                image=next(iter(uploads.images()), None),
                video=next(iter(uploads.videos()), None),
                allow_eviction=allow_eviction,
            )
            with uploads.adding_missing_files(), translate_rpc_errors(self._peer):
                call = await self._start(self._stub.Warm, request)
                response = await call
                return report_from_proto(response.report)

    async def warm_batch(
        self, images: Sequence[ImageLike], *, allow_eviction: bool = False
    ) -> list[ImageReport | MmstitchError]:
        """Warm up to 64 images in one call. Each gets its report, or the error that it met.

        Files are sent as they are. To upload only what the cache lacks, send the hashes first.
        Raises IncompatibleError if the gateway does not list the feature "warm_batch".
        """
        files = await asyncio.to_thread(as_images, images)
        self._count_upload(sum(len(file.data or b"") for file in files))
        request = gateway_pb2.WarmBatchRequest(
            images=map(image_to_proto, files), allow_eviction=allow_eviction
        )
        try:
            with translate_rpc_errors(self._peer):
                response = await self._stub.WarmBatch(request, **self._call_options())
        except IncompatibleError:
            # Asked only now, so that a batch costs one call.
            if WARM_BATCH in (await self.info()).features:
                raise
            raise IncompatibleError(describe_lack(self._peer, WARM_BATCH)) from None
        return results_from_proto(response.results, request.images)

    async def lookup(
        self, images: Sequence[ImageLike | VideoLike], *, upload_videos: bool = False
    ) -> list[CacheStatus]:
        """Where each image or video is cached. Only hashes are sent.

        With `upload_videos`, a video that is not cached gets its `redis_bytes` from its file.
        """
        files, uploads = await self._uploads_of(images)
        if upload_videos:
            uploads.want_videos()
        request = gateway_pb2.LookupCacheRequest(images=uploads.images(), videos=uploads.videos())
        with translate_rpc_errors(self._peer):
            call = await self._start(self._stub.LookupCache, request)
            response = await call
        of_images = map(status_from_proto, response.images)
        of_videos = map(status_from_proto, response.videos)
        return [next(of_videos if isinstance(file, Video) else of_images) for file in files]

    async def evict(self, images: Sequence[ImageLike | VideoLike]) -> Eviction:
        """Remove images and videos from Redis and from every encoder's memory."""
        _, uploads = await self._uploads_of(images, needs_feature=False)
        hashes = [image.sha256 for image in uploads.images()]
        hashes += [video.sha256 for video in uploads.videos()]
        request = gateway_pb2.EvictCacheRequest(sha256=hashes)
        with translate_rpc_errors(self._peer):
            response = await self._stub.EvictCache(request, **self._call_options())
        failures = {failure.address: failure.error for failure in response.failures}
        return Eviction(tuple(response.removed_sha256), failures)

    async def cache_stats(self) -> list[ReplicaStats]:
        """Each encoder replica's report on its cache and on Redis."""
        with translate_rpc_errors(self._peer):
            request = gateway_pb2.GetCacheStatsRequest()
            response = await self._stub.GetCacheStats(request, **self._call_options())
        return list(map(stats_from_proto, response.replicas))

    async def _prompt(
        self, given: PromptLike, images: Sequence[ImageLike], videos: Sequence[VideoLike]
    ) -> prompt_pb2.Prompt:
        """Raises UnsupportedError for one with a field that the gateway would drop."""
        prompt = as_prompt(given, len(images), len(videos))
        for feature in features_for(prompt, has_videos=bool(videos)):
            await self._require(feature)
        return prompt_to_proto(prompt)

    async def _require(self, feature: str) -> None:
        if feature not in (await self.info()).features:
            raise UnsupportedError(describe_lack(self._peer, feature))

    async def _uploads_of(
        self, given: Sequence[ImageLike | VideoLike], needs_feature: bool = True
    ) -> tuple[list[Image | Video], Uploads]:
        """For the methods that take images and videos in one list."""
        files = await asyncio.to_thread(as_files, given)
        images = [file for file in files if isinstance(file, Image)]
        videos = [file for file in files if isinstance(file, Video)]
        if videos and needs_feature:
            await self._require(VIDEO)
        return files, await asyncio.to_thread(Uploads, images, videos, self._count_upload)

    async def _start(self, method: Callable[..., _Call], request: object) -> _Call:
        return await start_call(method, request, self._peer, **self._call_options())

    def _call_options(self) -> dict[str, Any]:
        headers = self._headers | trace_headers()
        return {"timeout": self._timeout, "metadata": tuple(headers.items())}

    def _count_upload(self, length: int) -> None:
        self.uploaded_bytes += length

    async def _hashes_first(
        self,
        method: "grpc.aio.UnaryStreamMultiCallable[_Request, _Response]",
        request: Callable[..., _Request],
        images: Sequence[ImageLike],
        videos: Sequence[VideoLike],
    ) -> AsyncGenerator[_Response]:
        """Call with the files' hashes, and again with the files that the cache lacks.

        The gateway names unknown hashes before its first response, so the retry repeats nothing.
        """
        uploads = await asyncio.to_thread(Uploads, images, videos, self._count_upload)
        uploads.want_faxes()
        while True:
            with translate_rpc_errors(self._peer):
                call = await self._start(
                    method, request(images=uploads.images(), videos=uploads.videos())
                )
            try:
                with uploads.adding_missing_files(), translate_rpc_errors(self._peer):
                    async for response in call:
                        yield response
                    return
            finally:
                call.cancel()
