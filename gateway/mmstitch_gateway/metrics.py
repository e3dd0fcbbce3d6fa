"""The gateway's own metrics."""

from prometheus_client import Counter, Gauge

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
