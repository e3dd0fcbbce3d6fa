"""Finds an image's entry without encoding it: in a cache tier, or in an encode that is running."""

from dataclasses import dataclass, replace
from functools import partial

from mmstitch.cache.entry import EntryHeader
from mmstitch.cache.keys import Key
from mmstitch.cache.tier import Tier, TierError
from mmstitch.errors import InvalidRequestError
from mmstitch.runtime.stopwatch import Stopwatch
from mmstitch.types.cache_reports import CacheStatus
from mmstitch.types.layout import Size
from mmstitch.types.results import CacheTier
from mmstitch.types.video import VideoInfo
from mmstitch_encoder.cache.factory import shared_footprint
from mmstitch_encoder.cache.policy import WritePolicy
from mmstitch_encoder.cache.store import Store
from mmstitch_encoder.cache.tiered import TieredCache
from mmstitch_encoder.layouts import MediaVariant, layout_of, status_of_entry
from mmstitch_encoder.pipeline import Pipeline
from mmstitch_encoder.scheduling.in_flight import InFlightImage, InFlightImages
from mmstitch_encoder.scheduling.single_flight import SingleFlight


@dataclass(frozen=True)
class EncodeCall:
    """One get-or-encode call."""

    key: Key
    variant: MediaVariant
    policy: WritePolicy
    image: InFlightImage  # shared with the other calls for this key
    watch: Stopwatch


@dataclass(frozen=True)
class Found:
    """An image's entry, and where it came from."""

    header: EntryHeader
    rows: memoryview | None  # None if they were left in the shared tier
    source: CacheTier
    pieces_encoded: int = 0

    @property
    def size(self) -> Size:
        return self.header.embedding.image_size


class Finder:
    """Asks the tiers in the order that costs a call least. The `Encoder` starts the encodes."""

    def __init__(
        self,
        pipeline: Pipeline,
        cache: TieredCache,
        in_flight: InFlightImages,
        encodes: SingleFlight[Found],
    ) -> None:
        self._pipeline = pipeline
        self._cache = cache
        self._in_flight = in_flight
        self._encodes = encodes

    async def find(self, call: EncodeCall) -> Found | None:
        """The entry, if a tier has it or an encode is about to."""
        with call.watch.stage("cache"):
            found = await self._find_shared(call)
        if found is None:
            found = await self.find_local(call)
        if found is None and call.policy.is_live and self._cache.store:
            with call.watch.stage("cache"):
                found = await self._find_stored(call)
        return found

    async def find_local(self, call: EncodeCall) -> Found | None:
        """Look in memory, or wait for a running encode. A miss never yields to the event loop."""
        if entry := await self._cache.get_local(call.key):
            return Found(entry.header, entry.data, CacheTier.MEMORY)
        if entry := call.image.encoded:
            return Found(entry.header, entry.data, CacheTier.JOINED)
        if call.key in self._encodes:
            if call.policy.is_live:
                call.image.priority.make_live()
            with call.watch.stage("queue"):
                found = await self._encodes.join(call.key)
            return Found(found.header, found.rows, CacheTier.JOINED)
        return None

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
        if entry := await self._cache.get_local(key):
            status = replace(status_of_entry(entry.header), in_memory=True)
        elif image and image.status and (image.encoded or key in self._encodes):
            status = image.status

        async def is_in(tier: Tier | None) -> bool | None:
            """None if the tier is not asked, or does not answer."""
            nonlocal status
            if tier is None or (status.size and not always_ask_redis):
                return None
            try:
                header = await tier.header(key)
            except TierError:
                return None
            if header and not status.size:
                status = status_of_entry(header)
            return header is not None

        in_redis = await is_in(self._cache.shared)
        in_store = await is_in(self._cache.store.tier if self._cache.store else None)
        status = replace(status, in_redis=in_redis, in_store=in_store)
        known = status if status.size else CacheStatus(key.sha256, size, video=video)
        if known.size:
            data_bytes = self._pipeline.data_bytes(layout_of(variant, known))
            status = replace(status, redis_bytes=shared_footprint(data_bytes))
        return status

    async def _find_shared(self, call: EncodeCall) -> Found | None:
        """Ask the shared tier, unless this process has the answer."""
        key = call.key
        fits = partial(self._fits, call.variant)
        if call.policy.is_live and key in self._encodes:
            return None
        if call.policy is WritePolicy.RETURN_ROWS:
            if call.image.encoded or await self._cache.get_local(key):
                return None
            entry = await self._cache.get_shared(key, fits)
            return Found(entry.header, entry.data, CacheTier.REDIS) if entry else None
        if self._cache.store and not call.policy.is_live:
            return await self._find_warmed(call, self._cache.store)
        # The other callers need the entry to be there, and do not need its rows.
        header = await self._cache.renew_shared(key, call.policy)
        if header and fits(header):
            return Found(header, None, CacheTier.REDIS)
        return None

    async def _find_warmed(self, call: EncodeCall, store: Store) -> Found | None:
        """Warming with a store. The result has rows if a tier that needs the entry lacks it."""
        fits = partial(self._fits, call.variant)
        stored = await store.header_for_warming(call.key)
        shared = await self._cache.renew_shared(call.key, call.policy)
        in_store = stored is not None and fits(stored)
        in_redis = shared is not None and fits(shared)
        if stored and in_store and (in_redis or not self._cache.requires_redis(call.policy)):
            return Found(stored, None, CacheTier.STORE)
        if not (in_store or in_redis):
            return None
        entry = await self._cache.copy_for_warming(call.key, fits, from_store=in_store)
        source = CacheTier.STORE if in_store else CacheTier.REDIS
        return Found(entry.header, entry.data, source) if entry else None

    async def _find_stored(self, call: EncodeCall) -> Found | None:
        fits = partial(self._fits, call.variant)
        defer_write = call.policy is WritePolicy.OFFER_DIRECT
        entry = await self._cache.get_stored(call.key, fits, defer_write)
        if entry is None:
            return await self.find_local(call)  # an encode may have started meanwhile
        return Found(entry.header, entry.data, CacheTier.STORE)

    def _fits(self, variant: MediaVariant, header: EntryHeader) -> bool:
        try:
            layout = layout_of(variant, status_of_entry(header))
        except InvalidRequestError:
            return False
        return self._pipeline.fits(header.embedding, layout.embedding_count)
