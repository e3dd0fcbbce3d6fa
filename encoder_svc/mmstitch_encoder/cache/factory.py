"""Which tiers an encoder has. The rest of the encoder knows only the `Tier` interface."""

from mmstitch.cache.files.tier import open_store
from mmstitch.cache.keys import Key
from mmstitch.cache.memory import MemoryTier
from mmstitch.cache.redis.fields import redis_bytes
from mmstitch.cache.redis.tier import open_redis
from mmstitch.cache.tier import Ttl
from mmstitch.memory.arena import Allocate
from mmstitch.settings import CacheSettings
from mmstitch_encoder.cache.store import Store
from mmstitch_encoder.cache.tiered import TieredCache
from mmstitch_encoder.metrics import REDIS_ERRORS, STORE_ERRORS


def open_cache(settings: CacheSettings, allocate: Allocate, fingerprint: str) -> TieredCache:
    """The tiers that the settings name. `fingerprint` is the tower's."""

    def ttl(for_images: int) -> Ttl:
        for_tiles = min(settings.tile_ttl_seconds, for_images)
        return lambda key: for_tiles if isinstance(key, Key) and key.is_tile else for_images

    memory = MemoryTier(settings.memory_cache_bytes, ttl(settings.memory_cache_ttl_seconds))
    redis = open_redis(settings.redis, ttl(settings.cache_ttl_seconds), REDIS_ERRORS.inc)
    store = None
    if files := open_store(settings.store, fingerprint, STORE_ERRORS.inc):
        store = Store(files, settings.max_pending_write_bytes, settings.store_live_traffic)
    return TieredCache(memory, redis, settings.max_pending_write_bytes, allocate, store)


def shared_footprint(data_bytes: int) -> int:
    """The room that an entry takes in the shared tier. It helps to size one that is not set up."""
    return redis_bytes(data_bytes)
