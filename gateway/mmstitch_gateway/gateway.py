"""One request, from its images' hashes to the backend's answer. It knows no transport."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace

from mmstitch.budget import Budget
from mmstitch.errors import (
    ContextLengthError,
    InvalidRequestError,
    UnknownImageError,
    UnsupportedError,
)
from mmstitch.images.intake import (
    Inspected,
    check_request_pixels,
    image_label,
    inspect_all,
    naming,
    require_hash,
)
from mmstitch.model import Model
from mmstitch.prompt import Image, Prompt, Sampling
from mmstitch.results import (
    Embedding,
    FinishReason,
    ImageReport,
    PreparedPrompt,
    Summary,
    TextDelta,
    TokenizedPrompt,
)
from mmstitch.settings import GatewaySettings
from mmstitch.stopwatch import Stopwatch
from mmstitch_gateway.backends.base import Backend
from mmstitch_gateway.fleet_cache import FleetCache
from mmstitch_gateway.peers.fleet import Fleet
from mmstitch_gateway.peers.tokenizer import TokenizerPeer
from mmstitch_gateway.stitching import stitch
from mmstitch_gateway.tasks import all_or_none


class Gateway:
    def __init__(self, model: Model, backend: Backend | None, settings: GatewaySettings) -> None:
        self.info = model.info
        self.settings = settings
        self._backend = backend
        self._tokenizer = TokenizerPeer(settings.tokenizer, model.identity)
        self._fleet = Fleet(settings.encoder, model.identity)
        self.cache = FleetCache(self._fleet, settings.namespace)
        self._embedding_bytes = Budget(
            settings.max_embedding_bytes, "bytes of embeddings", "--max-embedding-bytes"
        )
        self._generations = Budget(settings.max_generations, "generations", "--max-generations")

    async def close(self) -> None:
        await asyncio.gather(self._tokenizer.close(), self._fleet.close())

    async def check_peers(self, timeout: float) -> None:
        """Raises unless the tokenizer and an encoder can serve."""
        await self._fleet.check(timeout)
        theirs = await self._tokenizer.check(timeout)
        self.info = replace(self.info, worst_case=theirs.worst_case)

    async def tokenize(
        self, prompt: Prompt, images: Sequence[Image], watch: Stopwatch
    ) -> TokenizedPrompt:
        return (await self._tokenize(prompt, images, watch))[0]

    @asynccontextmanager
    async def prepare(
        self, prompt: Prompt, images: Sequence[Image], watch: Stopwatch
    ) -> AsyncIterator[PreparedPrompt]:
        """The embeddings count against their budget until the context is left."""
        tokenized, inspected = await self._tokenize(prompt, images, watch)
        self._check_length(len(tokenized.token_ids))
        rows = {image.sha256: image.embedding_count for image in tokenized.images}
        values = sum(rows.values()) * tokenized.embedding_width
        with self._embedding_bytes.take(values * self._fleet.itemsize):
            with watch.stage("encode"):
                encoded = await self._embed_all(inspected)
            yield stitch(tokenized, encoded, watch.timings_ms)

    async def generate(
        self, prompt: Prompt, images: Sequence[Image], sampling: Sampling
    ) -> AsyncGenerator[TextDelta | Summary]:
        """Deltas, then one Summary. A bad request fails before the first of them."""
        if self._backend is None:
            raise UnsupportedError("this gateway runs no language model (--backend none)")
        watch, count = Stopwatch(), 0
        with self._generations.take(1):
            async with self.prepare(prompt, images, watch) as prepared:
                length = len(prepared.prompt.token_ids)
                room = self.info.context_length - length
                sampling = replace(sampling, max_tokens=min(sampling.max_tokens or room, room))
                with watch.stage("generate"):
                    async with aclosing(self._backend.generate(prepared, sampling)) as events:
                        async for event in events:
                            if isinstance(event, FinishReason):
                                reason = event
                            else:
                                count += len(event.token_ids)
                                yield event
        yield Summary(reason, length, count, prepared.images, watch.timings_ms)

    async def _tokenize(
        self, prompt: Prompt, images: Sequence[Image], watch: Stopwatch
    ) -> tuple[TokenizedPrompt, list[Inspected]]:
        with watch.stage("inspect"):
            inspected = await asyncio.to_thread(inspect_all, images, self.settings)
            inspected = await self._with_sizes(inspected)
        with watch.stage("tokenize"):
            tokenized = await self._tokenizer.tokenize(prompt, inspected)
        placed = (
            replace(image, has_more_frames=ours.has_more_frames)
            for image, ours in zip(tokenized.images, inspected, strict=True)
        )
        return replace(tokenized, images=tuple(placed)), inspected

    async def _with_sizes(self, images: list[Inspected]) -> list[Inspected]:
        """A bare hash gets its size from an upload in the same request, or from an encoder."""
        uploads = {image.sha256: image for image in images if image.upload}
        images = [image if image.size else uploads.get(image.sha256, image) for image in images]
        bare = list(dict.fromkeys(i.sha256 for i in images if i.sha256 and not i.size))
        found = await all_or_none(self.cache.lookup(sha256) for sha256 in bare)
        if unknown := [status.sha256 for status in found if not status.size]:
            raise UnknownImageError(unknown)
        known = {s.sha256: Inspected(s.sha256, s.size, s.has_more_frames) for s in found}
        images = [image if image.size else known[require_hash(image)] for image in images]
        check_request_pixels(images, self.settings)
        return images

    def _check_length(self, length: int) -> None:
        if length == 0:
            raise InvalidRequestError("the prompt is empty")
        if length >= self.info.context_length:
            raise ContextLengthError(
                f"the prompt is {length} tokens with its images expanded, which leaves no room "
                f"in the model's context of {self.info.context_length}"
            )

    async def _embed_all(
        self, images: Sequence[Inspected]
    ) -> dict[str, tuple[Embedding, ImageReport]]:
        first: dict[str, int] = {}
        for index, image in enumerate(images):
            with naming(image_label(index)):
                first.setdefault(require_hash(image), index)
        uploads = {image.sha256: image.upload for image in images if image.upload}

        async def embed(sha256: str) -> tuple[Embedding, ImageReport] | None:
            with naming(image_label(first[sha256])):
                try:
                    return await self.cache.embed(sha256, uploads.get(sha256))
                except UnknownImageError:
                    return None

        results = dict(zip(first, await all_or_none(map(embed, first)), strict=True))
        if unknown := [sha256 for sha256, result in results.items() if result is None]:
            raise UnknownImageError(unknown)
        return {sha256: result for sha256, result in results.items() if result}
