"""Gets an image's rows the cheapest way: from a cache tier, a running encode, or a new one.

A video takes the same way. Only how it is laid out and encoded differs.
"""

import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch

from mmstitch.cache.entry import Entry, EntryHeader
from mmstitch.cache.keys import Key
from mmstitch.errors import UnknownImageError
from mmstitch.media.intake import InspectedFile, InspectedImage, InspectedVideo
from mmstitch.media.quarantine import Quarantine
from mmstitch.media.workers.jobs import HARMFUL_FILE_ERRORS
from mmstitch.memory.arena import Arena
from mmstitch.runtime.budget import Budget
from mmstitch.runtime.priority import Priority
from mmstitch.runtime.stopwatch import Stopwatch
from mmstitch.settings import EncoderSettings
from mmstitch.types.cache_reports import ReplicaStats
from mmstitch.types.layout import Layout, Size
from mmstitch.types.results import CacheTier, EmbeddingHeader, ImageReport
from mmstitch.types.video import VideoInfo, VideoLayout
from mmstitch_encoder.cache.factory import open_cache
from mmstitch_encoder.cache.policy import WritePolicy
from mmstitch_encoder.finder import EncodeCall, Finder, Found
from mmstitch_encoder.layouts import MediaVariant, layout_of, status_of_entry, status_of_upload
from mmstitch_encoder.pipeline import Pipeline
from mmstitch_encoder.savings import Savings
from mmstitch_encoder.scheduling.in_flight import InFlightImages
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
        self._encodes: SingleFlight[Found] = SingleFlight()
        self.finder = Finder(pipeline, self.cache, self._in_flight, self._encodes)
        self._queue = Budget(settings.queue.max_queue_tokens, "queued tokens", "queue_tokens")
        self._counters = CacheCounters()
        self._savings = Savings()
        if self.cache.shared:
            self._warn_of_large_entries(settings.cache.max_pending_write_bytes)

    async def get_or_encode(
        self,
        key: Key,
        variant: MediaVariant,
        policy: WritePolicy,
        fetch_upload: FetchUpload,
        size: Size | None = None,
    ) -> EncodeResult:
        """An image's embedding, from the cache or newly encoded. `policy` says where it must go.

        `key` has the fingerprint of `variant`. `fetch_upload` is called only on a miss. If that
        gives no file, this raises UnknownImageError. `size` is what a caller who has the file
        has read from it. An entry of another size is a miss.
        """
        watch = Stopwatch()
        with self._in_flight.open(key) as image:
            call = EncodeCall(key, variant, policy, image, watch)
            found = await self.finder.find(call)
            if found is None or size not in (None, found.size):
                upload = await fetch_upload()
                if upload is None or upload.data is None:
                    raise UnknownImageError([key.sha256])
                if found and found.size != upload.size:
                    found = await self._remove_stale(call, upload)
                found = found or await self._join_or_encode(call, upload)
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

    async def evict(self, keys: Sequence[Key]) -> tuple[list[str], list[str]]:
        """Remove entries and their tiles. Returns the hashes of the images found, and the tiles."""
        for key in keys:
            if image := self._in_flight.get(key):
                image.encoded = None
        return await self.cache.evict(keys, self.pipeline.fingerprint)

    async def stats(self) -> ReplicaStats:
        return await self._counters.report(self.cache, self._queue.used, self.pipeline.fingerprint)

    async def _remove_stale(self, call: EncodeCall, upload: InspectedFile) -> Found | None:
        """Remove what an earlier release read at another size. Returns a sound copy, if any."""
        assert upload.size is not None
        with call.watch.stage("cache"):
            await self.cache.remove_other_sizes(call.key, upload.size)
        found = await self.finder.find(call)
        return found if found and found.size == upload.size else None

    async def _join_or_encode(self, call: EncodeCall, upload: InspectedFile) -> Found:
        key = call.key
        status = status_of_upload(upload, call.variant)
        layout = layout_of(call.variant, status)
        if call.policy is WritePolicy.WARM:  # before the work, and again before the write
            with call.watch.stage("cache"):
                await self.cache.require_room_to_warm(key, self.pipeline.data_bytes(layout))
        # Another call may have started while the file arrived. From this check to the start of
        # the encode nothing waits, so no second encode can slip in.
        if found := await self.finder.find_local(call):
            return found
        call.image.status = status
        call.image.priority = Priority(namespace=key.namespace, is_live=call.policy.is_live)
        return await self._encodes.run(key, lambda: self._encode(call, upload, layout))

    async def _encode(
        self, call: EncodeCall, upload: InspectedFile, layout: Layout | VideoLayout
    ) -> Found:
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
        return Found(header, image.encoded.data, CacheTier.MISS, result.encoded)

    async def _encode_image(
        self, call: EncodeCall, upload: InspectedImage, layout: Layout
    ) -> tuple[torch.Tensor, EncodedPieces]:
        priority = call.image.priority
        with self._queued(layout.patches, priority):
            with call.watch.stage("decode"):
                pieces = await self.pipeline.split(upload, layout, priority)
            result = await self._tiles.encode(call.key, pieces, priority, call.watch)
            return await self.pipeline.assemble(layout, result.rows, self._arena.allocate), result

    async def _encode_video(
        self, call: EncodeCall, upload: InspectedVideo, layout: VideoLayout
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

    async def _offer_directly(self, key: Key, found: Found) -> bool:
        """Start a missing entry's write. Returns whether it can be fetched from here meanwhile."""
        if found.rows is None:
            return False
        if found.source is CacheTier.MEMORY:  # a new encode has started its write already
            await self.cache.put(key, Entry(found.header, found.rows), defer_write=True)
        return await self.cache.get_local(key) is not None

    async def _wait_for_write(self, key: Key, found: Found, policy: WritePolicy) -> bool:
        """Do the write that the policy waits for. Returns whether the caller can have the entry."""
        if policy is WritePolicy.RETURN_ROWS or found.rows is None:
            return True
        entry = Entry(found.header, found.rows)
        if policy.is_live:
            return await self.cache.write_through(key, entry)
        await self.cache.warm(key, entry, policy, found.source)
        return True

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


def _report(call: EncodeCall, found: Found) -> ImageReport:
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
