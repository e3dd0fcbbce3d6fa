"""One request's images and videos, and how their embeddings are fetched from the encoders."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

from mmstitch.errors import UnavailableError, UnknownImageError
from mmstitch.media.intake import media_labels, prefix_errors, require_hash
from mmstitch.runtime.budget import Budget
from mmstitch.runtime.stopwatch import Stopwatch
from mmstitch.runtime.tasks import map_with_backpressure
from mmstitch.types.results import (
    CacheResult,
    ImageReport,
    PlacedImage,
    PreparedPrompt,
    TokenizedPrompt,
)
from mmstitch_gateway.backends.request import EmbeddingSource
from mmstitch_gateway.core.fleet_cache import FleetCache
from mmstitch_gateway.core.request_files import Download
from mmstitch_gateway.core.stitching import reports_in_order, stitch
from mmstitch_gateway.core.uploads import Uploads
from mmstitch_gateway.stored_embedding import StoredEmbedding

_T = TypeVar("_T")


class RequestMedia(EmbeddingSource):
    """The files of one tokenized prompt. Nothing is encoded until embeddings are asked for."""

    def __init__(
        self,
        prompt: TokenizedPrompt,
        *,
        uploads: Uploads,
        downloads: Mapping[str, Download],
        cache: FleetCache,
        embedding_bytes: Budget,
        watch: Stopwatch,
    ) -> None:
        self.prompt = prompt
        self.uploads = uploads
        self._downloads = downloads
        self._cache = cache
        self._embedding_bytes = embedding_bytes
        self._watch = watch
        # All are by hash, so a file that is sent twice is fetched once.
        self._reports: dict[str, ImageReport] = {}
        self._labels: dict[str, str] = {}
        self._placed: dict[str, PlacedImage] = {}
        labels = media_labels(len(prompt.images), len(prompt.videos))
        for label, placed in zip(labels, prompt.media, strict=True):
            with prefix_errors(label):
                sha256 = require_hash(placed)
            self._labels.setdefault(sha256, label)
            self._placed[sha256] = placed

    @property
    def image_reports(self) -> tuple[ImageReport, ...]:
        """For each image, where its embedding came from. Read it after they are fetched."""
        return reports_in_order(self.prompt.images, self._reports)

    @property
    def video_reports(self) -> tuple[ImageReport, ...]:
        return reports_in_order(self.prompt.videos, self._reports)

    @asynccontextmanager
    async def embeddings(self) -> AsyncIterator[PreparedPrompt]:
        rows_by_hash = {placed.sha256: placed.embedding_count for placed in self.prompt.media}
        value_count = sum(rows_by_hash.values()) * self.prompt.embedding_width
        with self._embedding_bytes.take(value_count * self._cache.itemsize, self._cache.namespace):
            by_hash = await self._fetch_each(self._cache.get_embedding)
            embeddings = stitch(self.prompt, by_hash)
            self.uploads.keep_as_spares()
            yield PreparedPrompt(
                prompt=self.prompt,
                embeddings=embeddings,
                images=self.image_reports,
                videos=self.video_reports,
                timings_ms=self._watch.timings_ms,
            )

    async def references(self, allow_direct: bool) -> tuple[StoredEmbedding, ...] | None:
        results = await self._fetch_each(
            partial(self._cache.get_reference, allow_direct=allow_direct)
        )
        stored = {sha256: result for sha256, result in results.items() if result}
        if len(stored) < len(results):
            return None
        self.uploads.keep_as_spares()
        return stitch(self.prompt, stored)

    async def _fetch_each(
        self, fetch: Callable[..., Awaitable[tuple[_T, ImageReport]]]
    ) -> Mapping[str, _T]:
        """Call a method of the cache for all the files at once. Returns the results by hash."""
        results: dict[str, _T] = {}

        async def fetch_or_download(sha256: str) -> tuple[_T, ImageReport]:
            placed = self._placed[sha256]
            try:
                return await fetch(sha256, self.uploads.get(sha256), placed.plan, size=placed.size)
            except UnknownImageError:
                if sha256 not in self._downloads:
                    raise
            file = await self._downloads[sha256]()
            return await fetch(sha256, file, placed.plan, size=placed.size)

        async def fetch_one(sha256: str) -> None:
            with prefix_errors(self._labels[sha256]):
                try:
                    result, report = await fetch_or_download(sha256)
                except UnknownImageError:
                    return  # raised below, with every hash that the client must upload
            results[sha256] = result
            # A backend's second attempt hits what the first had to encode. Report the miss.
            if sha256 not in self._reports or report.cache is CacheResult.MISS:
                self._reports[sha256] = report

        with self._watch.stage("encode"):
            await map_with_backpressure(fetch_one, list(self._labels))
        unknown = [sha256 for sha256 in self._labels if sha256 not in results]
        if not self.uploads.hashes.isdisjoint(unknown):
            raise UnavailableError("the cache lost an image after its upload was let go; try again")
        if unknown:
            raise UnknownImageError(unknown)
        return results
