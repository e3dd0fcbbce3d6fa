"""What an encoder counts, for its metrics and for `mmstitch cache stats`."""

from dataclasses import replace

from mmstitch.cache.tier import Tier, TierError
from mmstitch.types.cache_reports import EncoderStats, RedisStats, ReplicaStats
from mmstitch.types.results import CacheResult
from mmstitch_encoder import metrics
from mmstitch_encoder.cache.tiered import TieredCache


class CacheCounters:
    """One encoder's hits and misses since it started."""

    def __init__(self) -> None:
        self._counts = EncoderStats()

    def count_hit(self, source: CacheResult) -> None:
        match source:
            case CacheResult.MEMORY:
                self._counts.memory_hits += 1
            case CacheResult.REDIS:
                self._counts.redis_hits += 1
            case CacheResult.JOINED:
                self._counts.joins += 1
        metrics.IMAGES.labels(source).inc()

    def count_miss(self, *, pieces_encoded: int, pieces_reused: int) -> None:
        self._counts.misses += 1
        self._counts.pieces_encoded += pieces_encoded
        self._counts.pieces_reused += pieces_reused
        metrics.IMAGES.labels(CacheResult.MISS).inc()
        metrics.PIECES.labels("tower").inc(pieces_encoded)
        metrics.PIECES.labels("cache").inc(pieces_reused)

    async def report(self, cache: TieredCache, queue_tokens: int) -> ReplicaStats:
        """The counts, with how full each tier is. The gateway fills in the address."""
        redis = None
        error = None
        if cache.shared:
            try:
                redis = await _redis_stats(cache.shared)
            except TierError as failure:
                error = str(failure)
        memory = await cache.memory.usage()
        encoder = replace(
            self._counts,
            memory_entries=memory.entries,
            memory_bytes=memory.used_bytes,
            memory_limit_bytes=memory.limit_bytes,
            queue_tokens=queue_tokens,
            corrupt_entries=cache.corrupt_entries,
            redis_errors=cache.shared.errors if cache.shared else 0,
        )
        return ReplicaStats(address="", encoder=encoder, redis=redis, error=error)


async def _redis_stats(shared: Tier) -> RedisStats:
    usage = await shared.usage()
    return RedisStats(
        keys=usage.entries,
        used_bytes=usage.used_bytes,
        limit_bytes=usage.limit_bytes,
        eviction_policy=usage.eviction_policy,
        evicted_keys=usage.evictions,
    )
