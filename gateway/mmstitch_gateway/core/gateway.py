"""The steps of a request: inspect its files, tokenize, get embeddings, and generate."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace

from mmstitch.errors import BackendError, UnsupportedError
from mmstitch.media.intake import InspectedImage
from mmstitch.media.quarantine import Quarantine
from mmstitch.models.model import Model
from mmstitch.models.processor_kwargs import ProcessorKwargs
from mmstitch.runtime.budget import Budget
from mmstitch.runtime.call import Call, calling_as, this_call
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
from mmstitch_gateway.core.context_length import check_length
from mmstitch_gateway.core.first_token import FirstTokenTimer
from mmstitch_gateway.core.fleet_cache import FleetCache
from mmstitch_gateway.core.intake import IdentifiedFiles, Intake, MediaOptions
from mmstitch_gateway.core.media import RequestMedia
from mmstitch_gateway.core.request_files import RequestFile
from mmstitch_gateway.core.suspects import Suspects
from mmstitch_gateway.core.uploads import Uploads, spare_files
from mmstitch_gateway.peers.pools import EncoderPool, TokenizerPool

_EMBEDDING_COPIES = 2
# What a token counts under --max-open-request-bytes. In memory it takes three times that, as a
# request's own bytes may. An image named by its hash is a few bytes, and thousands of tokens.
_BYTES_PER_TOKEN = 16


@dataclass(frozen=True)
class GenerationReport:
    """The last event of a generation: what the gateway did for it, and how long that took."""

    prompt_tokens: int
    images: tuple[ImageReport, ...]
    timings_ms: Timings
    videos: tuple[ImageReport, ...] = ()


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

    `prepare` and `generate` empty the list of files that they are given. If the frontend keeps no
    other reference to them, their memory is free as soon as they are no longer needed.
    """

    def __init__(
        self,
        model: Model,
        settings: GatewaySettings,
        *,
        tokenizers: TokenizerPool,
        encoders: EncoderPool,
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
        quarantine = Quarantine()
        self.intake = Intake(model, settings, quarantine, lambda: self.info.context_length)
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
        return self._cache_under(self.intake.fleet_options)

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
        files: Sequence[RequestFile],
        watch: Stopwatch,
        processor_kwargs: ProcessorKwargs | None = None,
    ) -> TokenizedPrompt:
        """The prompt's token IDs, with its images and videos expanded. Nothing is encoded."""
        options = self.intake.options(processor_kwargs, files)
        with watch.stage("inspect"):
            identified = await self.intake.identify(files, options, self._cache_under(options))
        return await self._tokenize(prompt, identified, options, watch)

    async def tokenize_probe(self, prompt: Prompt, sizes: Sequence[Size]) -> TokenizedPrompt:
        """`tokenize` for a prompt of the gateway's own, outside any request."""
        files = IdentifiedFiles([InspectedImage(sha256=None, size=size) for size in sizes])
        with calling_as(Call("probe")):
            return await self._tokenize(prompt, files, self.intake.fleet_options, Stopwatch())

    @asynccontextmanager
    async def prepare(
        self,
        prompt: Prompt,
        files: list[RequestFile],
        watch: Stopwatch,
        processor_kwargs: ProcessorKwargs | None = None,
    ) -> AsyncIterator[PreparedPrompt]:
        """Token IDs and embeddings. They count against their budget until the context is left."""
        media = await self._lay_out(prompt, files, processor_kwargs, watch)
        async with media.embeddings() as prepared:
            media.uploads.drop()
            yield prepared

    async def generate(
        self,
        prompt: Prompt,
        files: list[RequestFile],
        options: GenerationOptions,
        processor_kwargs: ProcessorKwargs | None = None,
    ) -> AsyncGenerator[GenerationEvent]:
        """The backend's steps, and then one report. A bad request fails before the first step."""
        if self._backend is None:
            raise UnsupportedError("this gateway runs no language model (--backend none)")
        watch = Stopwatch()
        namespace = this_call().caller.namespace
        with self._generations.take(1, namespace):
            media = await self._lay_out(prompt, files, processor_kwargs, watch)
            first_token = FirstTokenTimer(media, is_streamed=options.stream)
            request = GenerationRequest(
                prompt=prompt,
                tokenized=media.prompt,
                media=media,
                namespace=namespace,
                options=options,
                on_first_token=first_token.stop,
            )
            with watch.stage("generate"):
                async with aclosing(self._backend.generate(request)) as steps:
                    try:
                        step = await anext(steps, None)
                    finally:  # after its first step, a backend no longer fails over
                        media.uploads.drop()
                    finish_check = _FinishCheck()
                    while step is not None:
                        first_token.add(step)
                        finish_check.add(step)
                        yield step
                        step = await anext(steps, None)
                    finish_check.require_all_finished()
        yield GenerationReport(
            prompt_tokens=len(media.prompt.token_ids),
            images=media.image_reports,
            videos=media.video_reports,
            timings_ms=watch.timings_ms,
        )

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

    def _cache_under(self, options: MediaOptions) -> FleetCache:
        return FleetCache(
            self._encoders,
            self._suspects,
            namespace=this_call().caller.namespace,
            options=options.images,
            video_options=options.video_values,
            itemsize=self._itemsize,
        )

    async def _lay_out(
        self,
        prompt: Prompt,
        files: list[RequestFile],
        processor_kwargs: ProcessorKwargs | None,
        watch: Stopwatch,
    ) -> RequestMedia:
        """Every step that comes before encoding, so that a bad request costs no encode."""
        options = self.intake.options(processor_kwargs, files)
        cache = self._cache_under(options)
        with watch.stage("inspect"):
            identified = await self.intake.identify(files, options, cache)
        files.clear()
        tokenized = await self._tokenize(prompt, identified, options, watch)
        await check_length(tokenized, self.info.context_length, options.videos)
        this_call().request_bytes.grow(_BYTES_PER_TOKEN * len(tokenized.token_ids))
        return RequestMedia(
            tokenized,
            uploads=Uploads(identified.media, this_call().request_bytes, self._spare_files),
            downloads=identified.downloads,
            cache=cache,
            embedding_bytes=self._embedding_bytes,
            watch=watch,
        )

    async def _tokenize(
        self, prompt: Prompt, files: IdentifiedFiles, options: MediaOptions, watch: Stopwatch
    ) -> TokenizedPrompt:
        with watch.stage("tokenize"):
            tokenized = await self._tokenizers.ask_any(
                lambda peer: peer.tokenize(
                    prompt, files.images, options.images, files.plans, options.video_values
                )
            )
        # The tokenizer saw no files, so it cannot know which of them are animated.
        placed_images = tuple(
            replace(placed, has_more_frames=inspected.has_more_frames)
            for placed, inspected in zip(tokenized.images, files.images, strict=True)
        )
        return replace(tokenized, images=placed_images)
