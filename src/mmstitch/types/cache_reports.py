"""What the cache says about itself. proto/mmstitch/v1/cache.proto describes each field."""

from collections.abc import Mapping
from dataclasses import dataclass

from mmstitch.types.layout import Size
from mmstitch.types.video import VideoInfo


@dataclass(frozen=True)
class CacheStatus:
    """Which cache tiers hold one image or video."""

    sha256: str
    size: Size | None = None  # None if the image is neither cached nor being encoded
    has_more_frames: bool = False
    in_memory: bool = False
    in_redis: bool | None = None  # None if Redis was not asked, or did not answer
    redis_bytes: int = 0
    video: VideoInfo | None = None  # for a video that has a size
    in_store: bool | None = None  # None if there is none, it was not asked, or it did not answer


@dataclass
class EncoderStats:
    """One encoder's memory tier and queue, and its counts since it started."""

    memory_entries: int = 0
    memory_bytes: int = 0
    memory_limit_bytes: int = 0
    queue_tokens: int = 0
    memory_hits: int = 0
    redis_hits: int = 0
    joins: int = 0
    misses: int = 0
    pieces_encoded: int = 0
    pieces_reused: int = 0
    corrupt_entries: int = 0
    redis_errors: int = 0
    store_hits: int = 0
    store_errors: int = 0
    fingerprint: str = ""


@dataclass(frozen=True)
class RedisStats:
    """How full Redis is, over all its shards and namespaces."""

    keys: int
    used_bytes: int
    limit_bytes: int  # 0 means no limit
    eviction_policy: str
    evicted_keys: int

    @property
    def room_bytes(self) -> int | None:
        """What warming may still fill. None if there is no limit."""
        return room_for_warming(self.used_bytes, self.limit_bytes)


@dataclass(frozen=True)
class StoreStats:
    """How full the durable store is, over all its namespaces and fingerprints."""

    entries: int
    used_bytes: int
    free_bytes: int | None  # None for a bucket
    is_partial: bool  # counting stopped early


def room_for_warming(used_bytes: int, limit_bytes: int) -> int | None:
    """A tenth of the limit stays free, for live traffic and Redis's buffers."""
    return max(0, limit_bytes * 9 // 10 - used_bytes) if limit_bytes else None


@dataclass(frozen=True)
class ReplicaStats:
    """One encoder replica's report on itself and its tiers, or the error that prevented it."""

    address: str
    encoder: EncoderStats | None = None
    redis: RedisStats | None = None
    error: str | None = None
    store: StoreStats | None = None


@dataclass(frozen=True)
class Eviction:
    """The result of removing images from the cache."""

    removed: tuple[str, ...]  # the hashes that were cached somewhere
    failures: Mapping[str, str]  # errors, by the address of a replica where the images may remain
