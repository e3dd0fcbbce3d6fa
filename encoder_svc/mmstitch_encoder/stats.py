"""What an encoder counts, for its metrics and for `mmstitch cache stats`."""

from dataclasses import replace

from mmstitch.cache.tier import Tier, TierError
from mmstitch.types.cache_reports import EncoderStats, RedisStats, ReplicaStats, StoreStats
from mmstitch.types.results import CacheResult, CacheTier
from mmstitch_encoder import metrics
from mmstitch_encoder.cache.tiered import TieredCache


class CacheCounters:
    """One encoder's hits and misses since it started."""

    def __init__(self) -> None:
        self._counts = EncoderStats()

    def count_hit(self, source: CacheTier) -> None:
        match source:
            case CacheTier.MEMORY:
                self._counts.memory_hits += 1
            case CacheTier.REDIS:
                self._counts.redis_hits += 1
            case CacheTier.STORE:
                self._counts.store_hits += 1
                metrics.STORE_HITS.inc()
            case CacheTier.JOINED:
                self._counts.joins += 1
        metrics.IMAGES.labels(source.cache_result).inc()

    def count_miss(self, *, pieces_encoded: int, pieces_reused: int) -> None:
        self._counts.misses += 1
        self._counts.pieces_encoded += pieces_encoded
        self._counts.pieces_reused += pieces_reused
        metrics.IMAGES.labels(CacheResult.MISS).inc()
        metrics.PIECES.labels("tower").inc(pieces_encoded)
        metrics.PIECES.labels("cache").inc(pieces_reused)

    async def report(self, cache: TieredCache, queue_tokens: int, fingerprint: str) -> ReplicaStats:
        """The counts, with how full each tier is. The gateway fills in the address."""
        redis = None
        store = None
        errors = []
        try:
            redis = await _redis_stats(cache.shared) if cache.shared else None
        except TierError as failure:
            errors.append(str(failure))
        try:
            store = await _store_stats(cache.store.tier) if cache.store else None
        except TierError as failure:
            errors.append(str(failure))
        memory = await cache.memory.usage()
        encoder = replace(
            self._counts,
            memory_entries=memory.entries,
            memory_bytes=memory.used_bytes,
            memory_limit_bytes=memory.limit_bytes,
            queue_tokens=queue_tokens,
            corrupt_entries=cache.corrupt_entries,
            redis_errors=cache.shared.errors if cache.shared else 0,
            fingerprint=fingerprint,
        )
        if cache.store:
            encoder.corrupt_entries += cache.store.corrupt_entries
            encoder.store_errors = cache.store.tier.errors
        error = "; ".join(errors) or None
        return ReplicaStats(address="", encoder=encoder, redis=redis, store=store, error=error)


async def _store_stats(store: Tier) -> StoreStats:
    usage = await store.usage()
    free_bytes = usage.limit_bytes - usage.used_bytes if usage.limit_bytes else None
    return StoreStats(usage.entries, usage.used_bytes, free_bytes, usage.is_partial)


async def _redis_stats(shared: Tier) -> RedisStats:
    usage = await shared.usage()
    return RedisStats(
        keys=usage.entries,
        used_bytes=usage.used_bytes,
        limit_bytes=usage.limit_bytes,
        eviction_policy=usage.eviction_policy,
        evicted_keys=usage.evictions,
    )
