"""The encoder's own metrics."""

from prometheus_client import Counter, Gauge, Histogram

from mmstitch.types.results import CacheResult

IMAGES = Counter("mmstitch_images", "Images served or encoded, by their source.", ["cache"])
PIECES = Counter("mmstitch_pieces", "Pieces of the images that missed.", ["source"])
BATCH_FILL = Histogram(
    "mmstitch_batch_fill_ratio",
    "A batch's tokens, as a share of --batch-tokens.",
    buckets=(0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 1),
)
TOWER_SECONDS = Counter("mmstitch_tower_busy_seconds", "Time spent on batches.")
_SAVED_SECONDS = Counter(
    "mmstitch_saved_seconds", "Work that the cache spared live requests.", ["stage"]
)
TOWER_SECONDS_SAVED = _SAVED_SECONDS.labels("tower")
DECODE_SECONDS_SAVED = _SAVED_SECONDS.labels("decode")
MEMORY_BYTES = Gauge("mmstitch_memory_cache_bytes", "The entries in the memory tier.")
REDIS_ERRORS = Counter(
    "mmstitch_redis_errors", "Redis operations that failed, or were skipped while it was away."
)
STORE_HITS = Counter("mmstitch_store_hits", "Images served from the durable store.")
STORE_ERRORS = Counter(
    "mmstitch_store_errors", "Store operations that failed, or were skipped while it was away."
)
DIRECT_FETCHES = Counter("mmstitch_direct_fetches", "Entries sent from --connector-port.")
CORRUPT_ENTRIES = Counter("mmstitch_corrupt_entries", "Entries that were read, and rejected.")
DROPPED_WRITES = Counter("mmstitch_dropped_writes", "Entries that did not reach their tier.")

for _result in CacheResult:  # a series that is absent until its first event has no rate for it
    IMAGES.labels(_result)
for _source in ("tower", "cache"):
    PIECES.labels(_source)
