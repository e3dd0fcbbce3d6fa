"""One request, from its images' hashes to the backend's answer. It knows no transport."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from mmstitch.errors import (
    ContextLengthError,
    InvalidRequestError,
    UnknownImageError,
    UnsupportedError,
)
from mmstitch.media.intake import (
    InspectedImage,
    check_request_pixels,
    inspect_all,
    require_hash,
)
from mmstitch.models.model import Model
from mmstitch.runtime.budget import Budget
from mmstitch.runtime.call import this_call
from mmstitch.runtime.rpc.channels import open_channel
from mmstitch.runtime.stopwatch import Stopwatch
from mmstitch.runtime.tls import channel_credentials, tls_from_flags
from mmstitch.settings import GatewaySettings
from mmstitch.types.model_info import ModelInfo
from mmstitch.types.prompt import Chat, Image, Prompt, Sampling
from mmstitch.types.results import (
    Dtype,
    FinishReason,
    ImageReport,
    PreparedPrompt,
    Summary,
    TextDelta,
    Timings,
    TokenizedPrompt,
)
from mmstitch_gateway.backends.base import Backend, Body, ChatOptions
from mmstitch_gateway.fleet_cache import FleetCache
from mmstitch_gateway.job import Job
from mmstitch_gateway.peers.encoder import EncoderPeer
from mmstitch_gateway.peers.replicas import Replicas
from mmstitch_gateway.peers.tokenizer import TokenizerPeer
from mmstitch_gateway.tasks import all_or_none, all_then_raise

_Peer = TypeVar("_Peer", TokenizerPeer, EncoderPeer)


@dataclass(frozen=True)
class Outcome:
    """What an answer took."""

    images: tuple[ImageReport, ...]
    timings_ms: Timings


class Gateway:
    def __init__(self, model: Model, backend: Backend | None, settings: GatewaySettings) -> None:
        self.settings = settings
        self.takes_all_fields = bool(backend and backend.takes_all_fields)
        self._info, self._backend = model.info, backend
        self.most_prompt_bytes = settings.prompt.prompt_bytes(model.family.context_length)
        tls = tls_from_flags(
            settings.peers.peer_tls_ca, settings.peers.peer_tls_cert, settings.peers.peer_tls_key
        )
        if tls:
            channel_credentials(tls)  # a bad file fails now

        def peer(kind: type[_Peer], address: str, target: str) -> _Peer:
            return kind(address, open_channel(address, tls, target), model.identity)

        self._tokenizers = Replicas(
            "tokenizer", settings.peers.tokenizer, partial(peer, TokenizerPeer)
        )
        self._encoders = Replicas("encoder", settings.peers.encoder, partial(peer, EncoderPeer))
        self._itemsize = Dtype.FLOAT32.itemsize
        self._embedding_bytes = Budget(
            settings.llm.max_embedding_bytes, "bytes of embeddings", "embedding_bytes"
        )
        most = settings.llm.max_generations or (backend.default_max_generations if backend else 1)
        self._generations = Budget(most, "generations", "generations")

    @property
    def info(self) -> ModelInfo:
        if self._backend:
            return replace(self._info, context_length=self._backend.context_length)
        return self._info

    @property
    def other_names(self) -> Sequence[str] | None:
        return self._backend.other_names if self._backend else None

    @property
    def cache(self) -> FleetCache:
        """The caller's part of it. Nothing in the gateway reaches the encoders another way."""
        return FleetCache(self._encoders, this_call().caller.namespace, self._itemsize)

    async def close(self) -> None:
        await asyncio.gather(self._tokenizers.close(), self._encoders.close())

    async def check_peers(self, timeout: float) -> None:
        """Raises unless a tokenizer, an encoder and the backend can serve."""
        await all_then_raise(
            self._check_encoders(timeout),
            self._check_tokenizers(timeout),
            self._check_backend(timeout),
        )

    async def _check_encoders(self, timeout: float) -> None:
        dtypes = await self._encoders.check(lambda peer: peer.check(timeout))
        self._itemsize = max(dtype.itemsize for dtype in dtypes)

    async def _check_tokenizers(self, timeout: float) -> None:
        theirs, *_ = await self._tokenizers.check(lambda peer: peer.check(timeout))
        self._info = replace(self._info, worst_case=theirs.worst_case)

    async def _check_backend(self, timeout: float) -> None:
        if self._backend:
            await self._backend.check(timeout)

    async def tokenize(
        self, prompt: Prompt, images: Sequence[Image], watch: Stopwatch
    ) -> TokenizedPrompt:
        return (await self._tokenize(prompt, images, watch))[0]

    @asynccontextmanager
    async def prepare(
        self, prompt: Prompt, images: Sequence[Image], watch: Stopwatch
    ) -> AsyncIterator[PreparedPrompt]:
        """The embeddings count against their budget until the context is left."""
        job = await self._admit(prompt, images, watch)
        async with job.embeddings() as prepared:
            yield prepared

    async def generate(
        self, prompt: Prompt, images: Sequence[Image], sampling: Sampling, adapter: str | None
    ) -> AsyncGenerator[TextDelta | Summary]:
        """Deltas, then one Summary. A bad request fails before the first of them."""
        count = 0
        async with (
            self._generation(prompt, images) as (backend, job),
            aclosing(backend.generate(job, sampling, adapter)) as events,
        ):
            async for event in events:
                if isinstance(event, FinishReason):
                    reason = event
                else:
                    count += len(event.token_ids)
                    yield event
        yield Summary(reason, len(job.prompt.token_ids), count, job.reports, job.watch.timings_ms)

    async def chat(
        self, chat: Chat, images: Sequence[Image], options: ChatOptions
    ) -> AsyncGenerator[Body | Outcome]:
        """The parts of an OpenAI reply, as `Backend.chat` gives them, then one Outcome."""
        async with (
            self._generation(chat, images) as (backend, job),
            aclosing(backend.chat(job, options)) as parts,
        ):
            async for part in parts:
                yield part
        yield Outcome(job.reports, job.watch.timings_ms)

    @asynccontextmanager
    async def _generation(
        self, prompt: Prompt, images: Sequence[Image]
    ) -> AsyncIterator[tuple[Backend, Job]]:
        if self._backend is None:
            raise UnsupportedError("this gateway runs no language model (--backend none)")
        with self._generations.take(1):
            job = await self._admit(prompt, images, Stopwatch())
            with job.watch.stage("generate"):
                yield self._backend, job

    async def _admit(self, prompt: Prompt, images: Sequence[Image], watch: Stopwatch) -> Job:
        tokenized, inspected = await self._tokenize(prompt, images, watch)
        self._check_length(len(tokenized.token_ids))
        return Job(prompt, tokenized, inspected, self.cache, self._embedding_bytes, watch)

    async def _tokenize(
        self, prompt: Prompt, images: Sequence[Image], watch: Stopwatch
    ) -> tuple[TokenizedPrompt, list[InspectedImage]]:
        with watch.stage("inspect"):
            inspected = await asyncio.to_thread(inspect_all, images, self.settings.limits)
            inspected = await self._with_sizes(inspected)
        with watch.stage("tokenize"):
            tokenized = await self._tokenizers.ask_owner(
                secrets.token_hex(8), lambda peer: peer.tokenize(prompt, inspected)
            )
        placed = (
            replace(image, has_more_frames=ours.has_more_frames)
            for image, ours in zip(tokenized.images, inspected, strict=True)
        )
        return replace(tokenized, images=tuple(placed)), inspected

    async def _with_sizes(self, images: list[InspectedImage]) -> list[InspectedImage]:
        """A bare hash gets its size from an upload in the same request, or from an encoder."""
        uploads = {image.sha256: image for image in images if image.data}
        images = [image if image.size else uploads.get(image.sha256, image) for image in images]
        bare = list(dict.fromkeys(i.sha256 for i in images if i.sha256 and not i.size))
        found = await all_or_none(self.cache.lookup(sha256) for sha256 in bare)
        if unknown := [status.sha256 for status in found if not status.size]:
            raise UnknownImageError(unknown)
        known = {s.sha256: InspectedImage(s.sha256, s.size, s.has_more_frames) for s in found}
        images = [image if image.size else known[require_hash(image)] for image in images]
        check_request_pixels(images, self.settings.limits)
        return images

    def _check_length(self, length: int) -> None:
        if length == 0:
            raise InvalidRequestError("the prompt is empty")
        if length >= self.info.context_length:
            raise ContextLengthError(
                f"the prompt is {length} tokens with its images expanded, which leaves no room "
                f"in the model's context of {self.info.context_length}"
            )
