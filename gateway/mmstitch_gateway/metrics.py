"""The gateway's own metrics."""

from prometheus_client import Counter, Gauge, Histogram

from mmstitch.types.results import CacheTier

PEERS = Gauge("mmstitch_peers", "Replicas that passed the gateway's last check.", ["peer"])
FAILOVERS = Counter("mmstitch_failovers", "Calls that went on to another replica.", ["peer"])
INLINE_REPEATS = Counter(
    "mmstitch_inline_repeats", "Calls to vLLM that failed by connector, and were repeated inline."
)
PROMPT_MISMATCHES = Gauge(
    "mmstitch_prompt_mismatches", "vLLM servers whose own prompts differ from ours.", ["probe"]
)
PROMPT_PROBES = ("text", "image")
for _probe in PROMPT_PROBES:
    PROMPT_MISMATCHES.labels(_probe)  # so that it reads 0, and is not absent
IMAGE_LINKS = Counter("mmstitch_image_links", "Image URLs, by what it took to get them.", ["how"])

FIRST_TOKEN_SECONDS = Histogram(
    "mmstitch_time_to_first_token_seconds",
    "From a request's arrival to its first token, by the slowest source of its embeddings.",
    ["tier"],
    # Close together, because a hit and a miss may differ by less than a factor of two.
    buckets=(
        *(0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75),
        *(1, 1.5, 2, 3, 5, 7.5, 10, 15, 30, 60, 120),
    ),
)
TIERS_SLOWEST_FIRST = (
    CacheTier.MISS,
    CacheTier.JOINED,
    CacheTier.STORE,
    CacheTier.REDIS,
    CacheTier.MEMORY,
)
NO_MEDIA = "none"  # the tier of a request that has only text
for _tier in (*TIERS_SLOWEST_FIRST, NO_MEDIA):
    FIRST_TOKEN_SECONDS.labels(_tier)
