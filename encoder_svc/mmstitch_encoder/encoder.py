"""Gets an image's embedding the cheapest way: memory, Redis, an encode under way, a new one."""

import asyncio
from collections.abc import Sequence

import torch

from mmstitch.budget import Budget
from mmstitch.entry import Entry, Key
from mmstitch.errors import InvalidImageError, UnknownImageError
from mmstitch.images.intake import Upload
from mmstitch.layout import Size
from mmstitch.results import CacheResult, Embedding, ImageReport
from mmstitch.settings import EncoderSettings
from mmstitch.stopwatch import Stopwatch
from mmstitch_encoder.cache.tiers import Cache
from mmstitch_encoder.flights import Flights
from mmstitch_encoder.pipeline import Pipeline


class Encoder:
    def __init__(self, pipeline: Pipeline, settings: EncoderSettings) -> None:
        self.pipeline = pipeline
        self.cache = Cache(settings, self._fits)
        self._geometry = pipeline.model.family.geometry
        self._encodes: Flights[Entry] = Flights()
        self._sizes_under_way: dict[Key, Size] = {}
        self._queue = Budget(settings.max_queue_tokens, "queued tokens", "--max-queue-tokens")

    async def embed(
        self, namespace: str, sha256: str, upload: Upload | None
    ) -> tuple[Embedding, ImageReport]:
        """Without `upload`, an image that is not known raises UnknownImageError."""
        watch = Stopwatch()
        key = Key(namespace, self.pipeline.fingerprint, sha256)
        entry, source = await self._find(key, upload, watch)
        pieces = self._geometry.layout(entry.embedding.image_size).pieces
        encoded = pieces if source is CacheResult.MISS else 0
        report = ImageReport(
            sha256, source, pieces, encoded, watch.timings_ms, entry.has_more_frames
        )
        return entry.embedding, report

    async def lookup(self, namespace: str, hashes: Sequence[str]) -> dict[str, Size]:
        """The sizes of those images that `embed` can serve without their bytes."""

        async def size(key: Key) -> Size | None:
            return self._sizes_under_way.get(key) or await self.cache.size(key)

        keys = [Key(namespace, self.pipeline.fingerprint, sha256) for sha256 in hashes]
        sizes = await asyncio.gather(*map(size, keys))
        return {sha256: size for sha256, size in zip(hashes, sizes, strict=True) if size}

    async def _find(
        self, key: Key, upload: Upload | None, watch: Stopwatch
    ) -> tuple[Entry, CacheResult]:
        with watch.stage("cache"):
            known = self.cache.from_memory(key) or key in self._encodes
            if not known and (entry := await self.cache.from_redis(key)):
                return entry, CacheResult.REDIS
            # From here to the start of an encode nothing waits, so no second one can slip in.
            if entry := self.cache.from_memory(key):
                return entry, CacheResult.MEMORY
        if key in self._encodes:
            with watch.stage("queue"):
                return await self._encodes.join(key), CacheResult.JOINED
        if upload is None:
            raise UnknownImageError([key.sha256])
        entry = await self._encodes.run(key, lambda: self._encode(key, upload, watch))
        return entry, CacheResult.MISS

    async def _encode(self, key: Key, upload: Upload, watch: Stopwatch) -> Entry:
        layout = self._geometry.layout(upload.header.size)
        self._sizes_under_way[key] = layout.size
        try:
            with self._queue.take(layout.patches):
                rows = await self.pipeline.embed(upload, layout, watch)
            data = await asyncio.to_thread(rows.view(torch.uint8).numpy().tobytes)
        finally:
            self._sizes_under_way.pop(key, None)
        shape = (rows.shape[0], rows.shape[1])
        embedding = Embedding(key.sha256, layout.size, self.pipeline.dtype, shape, data, str(key))
        entry = Entry(embedding, upload.header.has_more_frames)
        self.cache.put(key, entry)
        return entry

    def _fits(self, entry: Entry) -> bool:
        embedding = entry.embedding
        try:
            rows = self._geometry.layout(embedding.image_size).embedding_count
        except InvalidImageError:
            return False
        width = self.pipeline.model.family.embedding_width
        return (embedding.dtype, embedding.shape) == (self.pipeline.dtype, (rows, width))
