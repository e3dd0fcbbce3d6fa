"""The steps of a request: inspect its images, tokenize, get embeddings, and generate."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace

from mmstitch.errors import (
    ContextLengthError,
    InvalidRequestError,
    UnknownImageError,
    UnsupportedError,
)
from mmstitch.media.intake import InspectedImage, check_request_pixels, inspect_all, require_hash
from mmstitch.models.model import Model
from mmstitch.runtime.budget import Budget
from mmstitch.runtime.call import this_call
from mmstitch.runtime.stopwatch import Stopwatch
from mmstitch.settings import GatewaySettings
from mmstitch.types.model_info import ModelInfo
from mmstitch.types.prompt import Image, Prompt
from mmstitch.types.results import Dtype, ImageReport, PreparedPrompt, Timings, TokenizedPrompt
from mmstitch_gateway.backends.base import Backend, BackendCapabilities
from mmstitch_gateway.backends.events import GenerationStep
from mmstitch_gateway.backends.request import GenerationOptions, GenerationRequest
from mmstitch_gateway.core.fleet_cache import FleetCache
from mmstitch_gateway.core.media import RequestMedia
from mmstitch_gateway.peers.encoder import EncoderPeer
from mmstitch_gateway.peers.tokenizer import TokenizerPeer
from mmstitch_gateway.replicas.pool import ReplicaPool
from mmstitch_gateway.tasks import gather_or_cancel


@dataclass(frozen=True)
class GenerationReport:
    """The last event of a generation: what the gateway did for it, and how long that took."""

    prompt_tokens: int
    images: tuple[ImageReport, ...]
    timings_ms: Timings


GenerationEvent = GenerationStep | GenerationReport


class Gateway:
    """The gateway's core, which every frontend calls. The caller closes the pools."""

    def __init__(
        self,
        model: Model,
        settings: GatewaySettings,
        *,
        tokenizers: ReplicaPool[TokenizerPeer],
        encoders: ReplicaPool[EncoderPeer],
        backend: Backend | None,
    ) -> None:
        self.settings = settings
        self.capabilities = backend.capabilities if backend else BackendCapabilities()
        self.max_prompt_bytes = settings.prompt.prompt_bytes(model.family.context_length)
        self._info = model.info
        self._tokenizers = tokenizers
        self._encoders = encoders
        self._backend = backend
        self._itemsize = Dtype.FLOAT32.itemsize  # the worst case, until the encoders are checked
        self._embedding_bytes = Budget(
            settings.llm.max_embedding_bytes, "bytes of embeddings", "embedding_bytes"
        )
        default_max = backend.default_max_generations if backend else 1
        max_generations = settings.llm.max_generations or default_max
        self._generations = Budget(max_generations, "generations", "generations")

    @property
    def info(self) -> ModelInfo:
        """The model, with the context length that the backend serves."""
        if self._backend:
            return replace(self._info, context_length=self._backend.context_length)
        return self._info

    @property
    def other_model_names(self) -> Sequence[str]:
        return self._backend.other_model_names if self._backend else ()

    @property
    def cache(self) -> FleetCache:
        """The caller's namespace of the cache. No request reaches the encoders another way."""
        return FleetCache(self._encoders, this_call().caller.namespace, self._itemsize)

    async def tokenize(
        self, prompt: Prompt, images: Sequence[Image], watch: Stopwatch
    ) -> TokenizedPrompt:
        """The prompt's token IDs, with its images expanded. Nothing is encoded."""
        inspected = await self._inspect(images, watch)
        return await self._tokenize(prompt, inspected, watch)

    @asynccontextmanager
    async def prepare(
        self, prompt: Prompt, images: Sequence[Image], watch: Stopwatch
    ) -> AsyncIterator[PreparedPrompt]:
        """Token IDs and embeddings. They count against their budget until the context is left."""
        media = await self._lay_out(prompt, images, watch)
        async with media.embeddings() as prepared:
            yield prepared

    async def generate(
        self, prompt: Prompt, images: Sequence[Image], options: GenerationOptions
    ) -> AsyncGenerator[GenerationEvent]:
        """The backend's steps, and then one report. A bad request fails before the first step."""
        if self._backend is None:
            raise UnsupportedError("this gateway runs no language model (--backend none)")
        watch = Stopwatch()
        with self._generations.take(1):
            media = await self._lay_out(prompt, images, watch)
            request = GenerationRequest(
                prompt=prompt,
                tokenized=media.prompt,
                media=media,
                namespace=this_call().caller.namespace,
                options=options,
            )
            with watch.stage("generate"):
                async with aclosing(self._backend.generate(request)) as steps:
                    async for step in steps:
                        yield step
        yield GenerationReport(len(media.prompt.token_ids), media.reports, watch.timings_ms)

    async def check_peers(self, timeout: float) -> None:
        """Raises unless a tokenizer, an encoder and the backend can serve."""
        checks = [self._check_encoders(timeout), self._check_tokenizers(timeout)]
        if self._backend:
            checks.append(self._backend.check(timeout))
        # Not a TaskGroup: each check updates its pool, so one that fails must not cancel the rest.
        for failure in await asyncio.gather(*checks, return_exceptions=True):
            if failure:
                raise failure

    async def _check_encoders(self, timeout: float) -> None:
        await self._encoders.check(timeout)
        self._itemsize = max(encoder.dtype.itemsize for encoder in self._encoders.healthy)

    async def _check_tokenizers(self, timeout: float) -> None:
        await self._tokenizers.check(timeout)
        reported = self._tokenizers.healthy[0].info
        assert reported is not None
        self._info = replace(self._info, worst_case=reported.worst_case)

    async def _lay_out(
        self, prompt: Prompt, images: Sequence[Image], watch: Stopwatch
    ) -> RequestMedia:
        """Every step that comes before encoding, so that a bad request costs no encode."""
        inspected = await self._inspect(images, watch)
        tokenized = await self._tokenize(prompt, inspected, watch)
        self._check_length(len(tokenized.token_ids))
        return RequestMedia(
            tokenized,
            inspected,
            cache=self.cache,
            embedding_bytes=self._embedding_bytes,
            watch=watch,
        )

    async def _inspect(self, images: Sequence[Image], watch: Stopwatch) -> list[InspectedImage]:
        """Hash each image and find its size, within the limits. No pixels are decoded."""
        with watch.stage("inspect"):
            if any(image.data for image in images):
                inspected = await asyncio.to_thread(inspect_all, images, self.settings.limits)
            else:  # no file to read, so a thread would cost more than the work
                inspected = inspect_all(images, self.settings.limits)
            inspected = await self._with_sizes(inspected)
            check_request_pixels(inspected, self.settings.limits)
        return inspected

    async def _with_sizes(self, images: list[InspectedImage]) -> list[InspectedImage]:
        """A bare hash gets its size from an upload in the same request, or else from the cache."""
        known = {require_hash(image): image for image in images if image.data}
        bare_hashes = dict.fromkeys(require_hash(image) for image in images if not image.size)
        statuses = await gather_or_cancel(
            self.cache.lookup(sha256) for sha256 in bare_hashes if sha256 not in known
        )
        unknown = [status.sha256 for status in statuses if not status.size]
        if unknown:
            raise UnknownImageError(unknown)
        for status in statuses:
            known[status.sha256] = InspectedImage(
                sha256=status.sha256, size=status.size, has_more_frames=status.has_more_frames
            )
        return [image if image.size else known[require_hash(image)] for image in images]

    async def _tokenize(
        self, prompt: Prompt, images: Sequence[InspectedImage], watch: Stopwatch
    ) -> TokenizedPrompt:
        with watch.stage("tokenize"):
            tokenized = await self._tokenizers.ask_any(lambda peer: peer.tokenize(prompt, images))
        # The tokenizer saw no files, so it cannot know which of them are animated.
        placed_images = tuple(
            replace(placed, has_more_frames=inspected.has_more_frames)
            for placed, inspected in zip(tokenized.images, images, strict=True)
        )
        return replace(tokenized, images=placed_images)

    def _check_length(self, length: int) -> None:
        if length == 0:
            raise InvalidRequestError("the prompt is empty")
        if length >= self.info.context_length:
            raise ContextLengthError(
                f"the prompt is {length} tokens with its images expanded, which leaves no room "
                f"in the model's context of {self.info.context_length}"
            )
