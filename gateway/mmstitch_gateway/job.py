"""A tokenized request, whose embeddings are fetched in the form that its backend asks for."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

from mmstitch.errors import UnknownImageError
from mmstitch.media.intake import InspectedImage, image_label, naming, require_hash
from mmstitch.runtime.budget import Budget
from mmstitch.runtime.stopwatch import Stopwatch
from mmstitch.types.prompt import Prompt
from mmstitch.types.results import (
    CacheResult,
    ImageReport,
    PreparedPrompt,
    TokenizedPrompt,
)
from mmstitch_gateway.fleet_cache import FleetCache
from mmstitch_gateway.peers.encoder import StoredEmbedding
from mmstitch_gateway.stitching import reports_in_order, stitch
from mmstitch_gateway.tasks import all_or_none

_T = TypeVar("_T")


class Job:
    def __init__(
        self,
        source: Prompt,
        prompt: TokenizedPrompt,
        images: Sequence[InspectedImage],
        cache: FleetCache,
        embedding_bytes: Budget,
        watch: Stopwatch,
    ) -> None:
        self.source, self.prompt, self.watch = source, prompt, watch
        self.namespace = cache.namespace
        self._cache, self._embedding_bytes = cache, embedding_bytes
        self._files = {image.sha256: image.data for image in images if image.data}
        self._first_places: dict[str, int] = {}
        for index, image in enumerate(images):
            with naming(image_label(index)):
                self._first_places.setdefault(require_hash(image), index)
        self._reports: dict[str, ImageReport] = {}

    @property
    def reports(self) -> tuple[ImageReport, ...]:
        return reports_in_order(self.prompt, self._reports)

    @asynccontextmanager
    async def embeddings(self) -> AsyncIterator[PreparedPrompt]:
        """They count against their budget until the context is left."""
        rows = {image.sha256: image.embedding_count for image in self.prompt.images}
        values = sum(rows.values()) * self.prompt.embedding_width
        with self._embedding_bytes.take(values * self._cache.itemsize):
            embeddings = stitch(self.prompt, await self._for_each(self._cache.embed))
            yield PreparedPrompt(self.prompt, embeddings, self.reports, self.watch.timings_ms)

    async def stored(self, allow_direct: bool) -> tuple[StoredEmbedding, ...] | None:
        """Where the connector finds each embedding, or None if Redis refused one. No rows move."""
        found = await self._for_each(partial(self._cache.store, allow_direct=allow_direct))
        headers = {sha256: header for sha256, header in found.items() if header}
        return stitch(self.prompt, headers) if len(headers) == len(found) else None

    async def _for_each(
        self, ask: Callable[[str, bytes | None], Awaitable[tuple[_T, ImageReport]]]
    ) -> Mapping[str, _T]:
        answers: dict[str, _T] = {}

        async def one(sha256: str) -> None:
            with naming(image_label(self._first_places[sha256])):
                try:
                    answers[sha256], report = await ask(sha256, self._files.get(sha256))
                except UnknownImageError:
                    return
            # A second attempt finds in the cache what the first had to encode.
            if sha256 not in self._reports or report.cache is CacheResult.MISS:
                self._reports[sha256] = report

        with self.watch.stage("encode"):
            await all_or_none(map(one, self._first_places))
        if unknown := [sha256 for sha256 in self._first_places if sha256 not in answers]:
            raise UnknownImageError(unknown)
        return answers
