"""The steps of a request: inspect its images, tokenize, get embeddings, and generate."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace

from mmstitch.errors import (
    BackendError,
    ContextLengthError,
    InvalidRequestError,
    UnsupportedError,
)
from mmstitch.media.intake import InspectedImage, check_request_pixels
from mmstitch.media.quarantine import Quarantine
from mmstitch.models.model import Model
from mmstitch.models.variants import ImageOptions, ProcessorKwargs
from mmstitch.runtime.budget import Budget
from mmstitch.runtime.call import Call, calling_as, this_call
from mmstitch.runtime.inspector import Inspector
from mmstitch.runtime.stopwatch import Stopwatch
from mmstitch.settings import GatewaySettings
from mmstitch.types.layout import Size
from mmstitch.types.model_info import ModelInfo
from mmstitch.types.prompt import Prompt
from mmstitch.types.results import (
    DecodedTokens,
    Dtype,
    ImageReport,
    PreparedPrompt,
    Timings,
    TokenizedPrompt,
)
from mmstitch_gateway.backends.base import Backend, BackendCapabilities
from mmstitch_gateway.backends.events import GenerationStep
from mmstitch_gateway.backends.request import GenerationOptions, GenerationRequest
from mmstitch_gateway.core.fleet_cache import FleetCache
from mmstitch_gateway.core.media import RequestMedia
from mmstitch_gateway.core.request_images import ImageIdentifier, RequestImage
from mmstitch_gateway.core.suspects import Suspects
from mmstitch_gateway.core.uploads import Uploads, spare_files
from mmstitch_gateway.peers.encoder import EncoderPeer
from mmstitch_gateway.peers.tokenizer import TokenizerPeer
from mmstitch_gateway.replicas.pool import ReplicaPool

_EMBEDDING_COPIES = 2
# What a token counts under --max-open-request-bytes. In memory it takes three times that, as a
# request's own bytes may. An image named by its hash is a few bytes, and thousands of tokens.
_BYTES_PER_TOKEN = 16
_OPTIONS_FIELD = "mm_processor_kwargs"  # where a request has its image options


@dataclass(frozen=True)
class GenerationReport:
    """The last event of a generation: what the gateway did for it, and how long that took."""

    prompt_tokens: int
    images: tuple[ImageReport, ...]
    timings_ms: Timings


GenerationEvent = GenerationStep | GenerationReport


class _FinishCheck:
    """Checks that an answer is whole: a backend's stream may end early, and say nothing of it."""

    def __init__(self) -> None:
        self._has_ended: dict[int, bool] = {}  # by the choice's index

    def add(self, step: GenerationStep) -> None:
        for choice in step.choices:
            if not self._has_ended.get(choice.index):
                self._has_ended[choice.index] = bool(choice.finish_reason)

    def require_all_finished(self) -> None:
        if not (self._has_ended and all(self._has_ended.values())):
            raise BackendError("the backend's answer ended without a finish reason")


class Gateway:
    """The gateway's core, which every frontend calls. The caller starts and closes the pools.

    `prepare` and `generate` empty the list of images that they are given. If the frontend keeps no
    other reference to the files, their memory is free as soon as they are no longer needed.
    """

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
        self._variants = model.variants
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
        quarantine = Quarantine()
        self.inspector = Inspector(settings.limits, quarantine)
        self._suspects = Suspects(quarantine)
        self._spare_files = spare_files(settings.server.max_open_request_bytes)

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
    def engine_version(self) -> str | None:
        return self._backend.engine_version if self._backend else None

    @property
    def open_generations(self) -> int:
        """How many answers are waiting or running."""
        return self._generations.used

    @property
    def cache(self) -> FleetCache:
        """The caller's namespace of the cache. No request reaches the encoders another way."""
        return self._cache_under(None)

    async def encode_text(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """A text's IDs as the model's tokenizer gives them. Nothing is escaped or expanded."""
        return await self._tokenizers.ask_any(
            lambda peer: peer.encode_text(text, add_special_tokens)
        )

    async def decode_tokens(self, ids: Sequence[int]) -> DecodedTokens:
        """The text of token IDs, with its special tokens."""
        return await self._tokenizers.ask_any(lambda peer: peer.decode_tokens(ids))

    async def tokenize(
        self,
        prompt: Prompt,
        images: Sequence[RequestImage],
        watch: Stopwatch,
        image_options: ProcessorKwargs | None = None,
    ) -> TokenizedPrompt:
        """The prompt's token IDs, with its images expanded. Nothing is encoded."""
        cache = self._cache_under(image_options)
        inspected = await self._inspect(ImageIdentifier(self.inspector, cache), images, watch)
        return await self._tokenize(prompt, inspected, cache.options, watch)

    async def tokenize_probe(self, prompt: Prompt, sizes: Sequence[Size]) -> TokenizedPrompt:
        """`tokenize` for a prompt of the gateway's own, outside any request."""
        images = [InspectedImage(sha256=None, size=size) for size in sizes]
        with calling_as(Call("probe")):
            return await self._tokenize(prompt, images, {}, Stopwatch())

    @asynccontextmanager
    async def prepare(
        self,
        prompt: Prompt,
        images: list[RequestImage],
        watch: Stopwatch,
        image_options: ProcessorKwargs | None = None,
    ) -> AsyncIterator[PreparedPrompt]:
        """Token IDs and embeddings. They count against their budget until the context is left."""
        media = await self._lay_out(prompt, images, image_options, watch)
        async with media.embeddings() as prepared:
            media.uploads.drop()
            yield prepared

    async def generate(
        self,
        prompt: Prompt,
        images: list[RequestImage],
        options: GenerationOptions,
        image_options: ProcessorKwargs | None = None,
    ) -> AsyncGenerator[GenerationEvent]:
        """The backend's steps, and then one report. A bad request fails before the first step."""
        if self._backend is None:
            raise UnsupportedError("this gateway runs no language model (--backend none)")
        watch = Stopwatch()
        namespace = this_call().caller.namespace
        with self._generations.take(1, namespace):
            media = await self._lay_out(prompt, images, image_options, watch)
            request = GenerationRequest(
                prompt=prompt,
                tokenized=media.prompt,
                media=media,
                namespace=namespace,
                options=options,
            )
            with watch.stage("generate"):
                async with aclosing(self._backend.generate(request)) as steps:
                    try:
                        step = await anext(steps, None)
                    finally:  # after its first step, a backend no longer fails over
                        media.uploads.drop()
                    finish_check = _FinishCheck()
                    while step is not None:
                        finish_check.add(step)
                        yield step
                        step = await anext(steps, None)
                    finish_check.require_all_finished()
        yield GenerationReport(len(media.prompt.token_ids), media.reports, watch.timings_ms)

    def held_bytes(self) -> int:
        """The most memory that the embeddings and the spare files take now."""
        return _EMBEDDING_COPIES * self._embedding_bytes.used + int(self._spare_files.currsize)

    def check_peers(self) -> None:
        """Raises unless an encoder, a tokenizer and the backend can serve."""
        self._encoders.require_healthy()
        self._tokenizers.require_healthy()
        if self._backend:
            self._backend.require_healthy()

    def note_peers(self) -> None:
        """Record what the healthy peers say. It is kept while none is healthy."""
        if encoders := self._encoders.healthy:
            self._itemsize = max(encoder.dtype.itemsize for encoder in encoders)
        if tokenizers := self._tokenizers.healthy:
            reported = tokenizers[0].info
            assert reported is not None
            self._info = replace(self._info, worst_case=reported.worst_case)

    def _cache_under(self, image_options: ProcessorKwargs | None) -> FleetCache:
        return FleetCache(
            self._encoders,
            self._suspects,
            namespace=this_call().caller.namespace,
            options=self._overrides(image_options) if image_options else {},
            itemsize=self._itemsize,
        )

    def _overrides(self, image_options: ProcessorKwargs) -> ImageOptions:
        """Those of a request's image options that differ from the fleet's."""
        try:
            if not self.settings.access.allow_request_image_options:
                raise InvalidRequestError("it needs the gateway's --allow-request-image-options")
            return self._variants.of_processor_kwargs(image_options).overrides
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{_OPTIONS_FIELD}: {error}", _OPTIONS_FIELD) from None

    async def _lay_out(
        self,
        prompt: Prompt,
        images: list[RequestImage],
        image_options: ProcessorKwargs | None,
        watch: Stopwatch,
    ) -> RequestMedia:
        """Every step that comes before encoding, so that a bad request costs no encode."""
        cache = self._cache_under(image_options)
        identifier = ImageIdentifier(self.inspector, cache)
        inspected = await self._inspect(identifier, images, watch)
        images.clear()
        tokenized = await self._tokenize(prompt, inspected, cache.options, watch)
        self._check_length(len(tokenized.token_ids))
        this_call().request_bytes.grow(_BYTES_PER_TOKEN * len(tokenized.token_ids))
        return RequestMedia(
            tokenized,
            inspected,
            uploads=Uploads(inspected, this_call().request_bytes, self._spare_files),
            downloads=identifier.downloads,
            cache=cache,
            embedding_bytes=self._embedding_bytes,
            watch=watch,
        )

    async def _inspect(
        self, identifier: ImageIdentifier, images: Sequence[RequestImage], watch: Stopwatch
    ) -> list[InspectedImage]:
        with watch.stage("inspect"):
            inspected = await identifier.identify(images)
            check_request_pixels(inspected, self.settings.limits)
        return inspected

    async def _tokenize(
        self,
        prompt: Prompt,
        images: Sequence[InspectedImage],
        options: ImageOptions,
        watch: Stopwatch,
    ) -> TokenizedPrompt:
        with watch.stage("tokenize"):
            tokenized = await self._tokenizers.ask_any(
                lambda peer: peer.tokenize(prompt, images, options)
            )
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
