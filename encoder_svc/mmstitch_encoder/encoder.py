"""Gets an image's rows the cheapest way: from a cache tier, a running encode, or a new one.

A video takes the same way. Only how it is laid out and encoded differs.
"""

import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from mmstitch.cache.entry import Entry, EntryHeader
from mmstitch.cache.keys import Key
from mmstitch.cache.tier import TierError
from mmstitch.errors import InvalidRequestError, UnknownImageError
from mmstitch.media.intake import InspectedFile, InspectedImage, InspectedVideo
from mmstitch.media.quarantine import Quarantine
from mmstitch.media.workers.jobs import HARMFUL_FILE_ERRORS
from mmstitch.memory.arena import Arena
from mmstitch.runtime.budget import Budget
from mmstitch.runtime.priority import Priority
from mmstitch.runtime.stopwatch import Stopwatch
from mmstitch.settings import EncoderSettings
from mmstitch.types.cache_reports import CacheStatus, ReplicaStats
from mmstitch.types.layout import Layout, Size
from mmstitch.types.results import CacheTier, EmbeddingHeader, ImageReport
from mmstitch.types.video import VideoInfo, VideoLayout
from mmstitch_encoder.cache.factory import open_cache, shared_footprint
from mmstitch_encoder.cache.policy import WritePolicy
from mmstitch_encoder.cache.store import Store
from mmstitch_encoder.layouts import MediaVariant, layout_of, status_of_entry, status_of_upload
from mmstitch_encoder.pipeline import Pipeline
from mmstitch_encoder.savings import Savings
from mmstitch_encoder.scheduling.in_flight import InFlightImage, InFlightImages
from mmstitch_encoder.scheduling.single_flight import SingleFlight
from mmstitch_encoder.stats import CacheCounters
from mmstitch_encoder.tensors import as_bytes, embedding_header
from mmstitch_encoder.tiles import EncodedPieces, TileEncoder
from mmstitch_encoder.video_pipeline import VideoPipeline

logger = logging.getLogger(__name__)

_WARMING_FRACTION = 0.25  # of the queue: the rest stays free for live requests
# A video reaches the tower a batch at a time, so it holds up the queue less than its size says.
_MAX_VIDEO_FRACTION = 0.125

# Gets the image's file from the caller, or None if the caller has only its hash.
FetchUpload = Callable[[], Awaitable[InspectedFile | None]]


@dataclass(frozen=True)
class EncodeResult:
    """What a get-or-encode call gives."""

    report: ImageReport
    header: EmbeddingHeader | None  # None if the connector's write to Redis failed
    rows: memoryview | None = field(repr=False)  # only under WritePolicy.RETURN_ROWS
    video: VideoInfo | None  # for a video: the scan that its rows rest on
    needs_direct_fetch: bool  # Redis may lack it so far, so the connector fetches it from here


@dataclass(frozen=True)
class _Call:
    """One get-or-encode call."""

    key: Key
    variant: MediaVariant
    policy: WritePolicy
    image: InFlightImage  # shared with the other calls for this key
    watch: Stopwatch


@dataclass(frozen=True)
class _Found:
    """An image's entry, and where it came from."""

    header: EntryHeader
    rows: memoryview | None  # None if they were left in the shared tier
    source: CacheTier
    pieces_encoded: int = 0


class Encoder:
    """The tower behind its cache. Simultaneous calls for one image share one encode."""

    def __init__(self, pipeline: Pipeline, settings: EncoderSettings) -> None:
        self.pipeline = pipeline
        self._arena = Arena.private(
            settings.cache.memory_cache_bytes + settings.cache.max_pending_write_bytes
        )
        self.cache = open_cache(settings.cache, self._arena.allocate, pipeline.fingerprint)
        self.videos = VideoPipeline(pipeline)
        self._tiles = TileEncoder(
            pipeline, self.videos, self.cache, self._arena.allocate, settings.cache
        )
        self.quarantine = Quarantine()
        self._in_flight = InFlightImages()
        self._encodes: SingleFlight[_Found] = SingleFlight()
        self._queue = Budget(settings.queue.max_queue_tokens, "queued tokens", "queue_tokens")
        self._counters = CacheCounters()
        self._savings = Savings()
        if self.cache.shared:
            self._warn_of_large_entries(settings.cache.max_pending_write_bytes)

    async def get_or_encode(
        self, key: Key, variant: MediaVariant, policy: WritePolicy, fetch_upload: FetchUpload
    ) -> EncodeResult:
        """An image's embedding, from the cache or newly encoded. `policy` says where it must go.

        `key` has the fingerprint of `variant`. `fetch_upload` is called only on a miss. If that
        gives no file, this raises UnknownImageError.
        """
        watch = Stopwatch()
        with self._in_flight.open(key) as image:
            call = _Call(key, variant, policy, image, watch)
            with watch.stage("cache"):
                found = await self._find_shared(call)
            if found is None:
                found = await self._find_local(call)
            if found is None and policy.is_live and self.cache.store:
                with watch.stage("cache"):
                    found = await self._find_stored(call)
            if found is None:
                upload = await fetch_upload()
                if upload is None or upload.data is None:
                    raise UnknownImageError([key.sha256])
                found = await self._join_or_encode(call, upload)
            if policy.is_live and found.source is not CacheTier.MISS:
                self._counters.count_hit(found.source)
            if policy.is_live:
                is_hit = found.source is not CacheTier.MISS
                self._savings.count_use(key, found.header.cost, is_hit=is_hit)
            with watch.stage("cache"):
                needs_direct_fetch = False
                if policy is WritePolicy.OFFER_DIRECT:
                    needs_direct_fetch = await self._offer_directly(key, found)
                if needs_direct_fetch:
                    is_delivered = True
                else:
                    is_delivered = await self._wait_for_write(key, found, policy)
        return EncodeResult(
            report=_report(call, found),
            header=found.header.embedding if is_delivered else None,
            rows=found.rows if policy is WritePolicy.RETURN_ROWS else None,
            video=found.header.video,
            needs_direct_fetch=needs_direct_fetch,
        )

    async def lookup(
        self,
        key: Key,
        variant: MediaVariant,
        size: Size | None,
        always_ask_redis: bool,
        video: VideoInfo | None = None,
    ) -> CacheStatus:
        """Where an image is cached. If it is not, `size` or `video` gives its entry's size."""
        status = CacheStatus(key.sha256)
        image = self._in_flight.get(key)
        if entry := await self.cache.get_local(key):
            status = replace(status_of_entry(entry.header), in_memory=True)
        elif image and image.status and (image.encoded or key in self._encodes):
            status = image.status
        if self.cache.shared and (always_ask_redis or not status.size):
            with suppress(TierError):
                header = await self.cache.shared.header(key)
                if header and not status.size:
                    status = status_of_entry(header)
                status = replace(status, in_redis=header is not None)
        if self.cache.store and (always_ask_redis or not status.size):
            with suppress(TierError):
                header = await self.cache.store.tier.header(key)
                if header and not status.size:
                    status = replace(status_of_entry(header), in_redis=status.in_redis)
                status = replace(status, in_store=header is not None)
        known = status if status.size else CacheStatus(key.sha256, size, video=video)
        if known.size:
            data_bytes = self.pipeline.data_bytes(layout_of(variant, known))
            status = replace(status, redis_bytes=shared_footprint(data_bytes))
        return status

    async def evict(self, keys: Sequence[Key]) -> tuple[list[str], list[str]]:
        """Remove entries and their tiles. Returns the hashes of the images found, and the tiles."""
        for key in keys:
            if image := self._in_flight.get(key):
                image.encoded = None
        return await self.cache.evict(keys, self.pipeline.fingerprint)

    async def stats(self) -> ReplicaStats:
        return await self._counters.report(self.cache, self._queue.used, self.pipeline.fingerprint)

    async def _find_shared(self, call: _Call) -> _Found | None:
        """Ask the shared tier, unless this process has the answer."""
        key = call.key
        fits = partial(self._fits, call.variant)
        if call.policy.is_live and key in self._encodes:
            return None
        if call.policy is WritePolicy.RETURN_ROWS:
            if call.image.encoded or await self.cache.get_local(key):
                return None
            entry = await self.cache.get_shared(key, fits)
            return _Found(entry.header, entry.data, CacheTier.REDIS) if entry else None
        if self.cache.store and not call.policy.is_live:
            return await self._find_warmed(call, self.cache.store)
        # The other callers need the entry to be there, and do not need its rows.
        header = await self.cache.renew_shared(key, call.policy)
        if header and fits(header):
            return _Found(header, None, CacheTier.REDIS)
        return None

    async def _find_warmed(self, call: _Call, store: Store) -> _Found | None:
        """Warming with a store. The result has rows if a tier that needs the entry lacks it."""
        fits = partial(self._fits, call.variant)
        stored = await store.header_for_warming(call.key)
        shared = await self.cache.renew_shared(call.key, call.policy)
        in_store = stored is not None and fits(stored)
        in_redis = shared is not None and fits(shared)
        if stored and in_store and (in_redis or not self.cache.requires_redis(call.policy)):
            return _Found(stored, None, CacheTier.STORE)
        if not (in_store or in_redis):
            return None
        entry = await self.cache.copy_for_warming(call.key, fits, from_store=in_store)
        source = CacheTier.STORE if in_store else CacheTier.REDIS
        return _Found(entry.header, entry.data, source) if entry else None

    async def _find_stored(self, call: _Call) -> _Found | None:
        fits = partial(self._fits, call.variant)
        defer_write = call.policy is WritePolicy.OFFER_DIRECT
        entry = await self.cache.get_stored(call.key, fits, defer_write)
        if entry is None:
            return await self._find_local(call)  # an encode may have started meanwhile
        return _Found(entry.header, entry.data, CacheTier.STORE)

    async def _find_local(self, call: _Call) -> _Found | None:
        """Look in memory, or wait for a running encode. A miss never yields to the event loop."""
        if entry := await self.cache.get_local(call.key):
            return _Found(entry.header, entry.data, CacheTier.MEMORY)
        if entry := call.image.encoded:
            return _Found(entry.header, entry.data, CacheTier.JOINED)
        if call.key in self._encodes:
            if call.policy.is_live:
                call.image.priority.make_live()
            with call.watch.stage("queue"):
                found = await self._encodes.join(call.key)
            return _Found(found.header, found.rows, CacheTier.JOINED)
        return None

    async def _join_or_encode(self, call: _Call, upload: InspectedFile) -> _Found:
        key = call.key
        status = status_of_upload(upload, call.variant)
        layout = layout_of(call.variant, status)
        if call.policy is WritePolicy.WARM:  # before the work, and again before the write
            with call.watch.stage("cache"):
                await self.cache.require_room_to_warm(key, self.pipeline.data_bytes(layout))
        # Another call may have started while the file arrived. From this check to the start of
        # the encode nothing waits, so no second encode can slip in.
        if found := await self._find_local(call):
            return found
        call.image.status = status
        call.image.priority = Priority(namespace=key.namespace, is_live=call.policy.is_live)
        return await self._encodes.run(key, lambda: self._encode(call, upload, layout))

    async def _encode(
        self, call: _Call, upload: InspectedFile, layout: Layout | VideoLayout
    ) -> _Found:
        key = call.key
        image = call.image
        priority = image.priority
        self._savings.start_encode()
        try:
            if isinstance(layout, VideoLayout):
                assert isinstance(upload, InspectedVideo)
                rows, result = await self._encode_video(call, upload, layout)
            else:
                assert isinstance(upload, InspectedImage)
                rows, result = await self._encode_image(call, upload, layout)
        except HARMFUL_FILE_ERRORS as error:
            raise self.quarantine.add(key.namespace, key.sha256, error) from None
        assert image.status is not None
        header = EntryHeader(
            embedding=embedding_header(rows, key, layout.size),
            has_more_frames=image.status.has_more_frames,
            tiles=result.hashes,
            video=image.status.video,
            cost=self._savings.finish_encode(
                pieces=layout.pieces, pieces_encoded=result.encoded, is_live=priority.is_live
            ),
        )
        image.encoded = Entry(header, as_bytes(rows))
        # A warmed image stays out of memory, where it would take the place of one in use.
        if priority.is_live:
            defer_write = call.policy is WritePolicy.OFFER_DIRECT
            await self.cache.put(key, image.encoded, defer_write)
            for tile_key, tile in result.new_entries:
                await self.cache.put(tile_key, tile)
            if self.cache.store:
                self.cache.store.offer(key, image.encoded)
            if result.new_entries:  # as large again as the entry, so they may have pushed it out
                await self.cache.memory.put(key, image.encoded)
        self._counters.count_miss(
            pieces_encoded=result.encoded, pieces_reused=layout.pieces - result.encoded
        )
        return _Found(header, image.encoded.data, CacheTier.MISS, result.encoded)

    async def _encode_image(
        self, call: _Call, upload: InspectedImage, layout: Layout
    ) -> tuple[torch.Tensor, EncodedPieces]:
        priority = call.image.priority
        with self._queued(layout.patches, priority):
            with call.watch.stage("decode"):
                pieces = await self.pipeline.split(upload, layout, priority)
            result = await self._tiles.encode(call.key, pieces, priority, call.watch)
            return await self.pipeline.assemble(layout, result.rows, self._arena.allocate), result

    async def _encode_video(
        self, call: _Call, upload: InspectedVideo, layout: VideoLayout
    ) -> tuple[torch.Tensor, EncodedPieces]:
        assert upload.data is not None
        priority = call.image.priority
        tokens = min(layout.patches, math.ceil(_MAX_VIDEO_FRACTION * self._queue.limit))
        with self._queued(tokens, priority):
            result = await self._tiles.encode_video(
                call.key, upload.data, layout, priority, call.watch
            )
        return result.rows[0], result

    def _queued(self, tokens: int, priority: Priority) -> AbstractContextManager[None]:
        fraction = 1 if priority.is_live else _WARMING_FRACTION
        return self._queue.take(tokens, priority.namespace, fraction)

    async def _offer_directly(self, key: Key, found: _Found) -> bool:
        """Start a missing entry's write. Returns whether it can be fetched from here meanwhile."""
        if found.rows is None:
            return False
        if found.source is CacheTier.MEMORY:  # a new encode has started its write already
            await self.cache.put(key, Entry(found.header, found.rows), defer_write=True)
        return await self.cache.get_local(key) is not None

    async def _wait_for_write(self, key: Key, found: _Found, policy: WritePolicy) -> bool:
        """Do the write that the policy waits for. Returns whether the caller can have the entry."""
        if policy is WritePolicy.RETURN_ROWS or found.rows is None:
            return True
        entry = Entry(found.header, found.rows)
        if policy.is_live:
            return await self.cache.write_through(key, entry)
        await self.cache.warm(key, entry, policy, found.source)
        return True

    def _fits(self, variant: MediaVariant, header: EntryHeader) -> bool:
        try:
            layout = layout_of(variant, status_of_entry(header))
        except InvalidRequestError:
            return False
        return self.pipeline.fits(header.embedding, layout.embedding_count)

    def _warn_of_large_entries(self, max_pending_write_bytes: int) -> None:
        worst = self.pipeline.model.family.geometry.worst_layout()
        largest = self.pipeline.data_bytes(worst)
        if 2 * largest > max_pending_write_bytes:
            logger.warning(
                "an image of %s takes %.0f MB, and may not reach Redis: shrink images with "
                "--image-options, or raise --max-pending-write-bytes",
                worst.size,
                largest / 1e6,
            )


def _report(call: _Call, found: _Found) -> ImageReport:
    embedding = found.header.embedding
    return ImageReport(
        sha256=embedding.sha256,
        cache=found.source.cache_result,
        tier=found.source,
        pieces=layout_of(call.variant, status_of_entry(found.header)).pieces,
        pieces_encoded=found.pieces_encoded,
        timings_ms=call.watch.timings_ms,
        has_more_frames=found.header.has_more_frames,
    )
