"""The metrics that every service has. docs/monitoring.md lists all of them."""

from functools import cache

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]

# From a cache hit to a long answer.
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)

READY = Gauge("mmstitch_ready", "1 while the service takes requests.", ["component"])
REQUESTS = Counter(
    "mmstitch_requests", "Requests that have ended.", ["component", "method", "outcome"]
)
REQUEST_SECONDS = Histogram(
    "mmstitch_request_duration_seconds",
    "The time of requests that succeeded.",
    ["component", "method"],
    buckets=_SECONDS,
)
STAGE_SECONDS = Histogram(
    "mmstitch_stage_duration_seconds",
    "A request's time in each stage.",
    ["component", "stage"],
    buckets=_SECONDS,
)
REFUSALS = Counter("mmstitch_refusals", "Refusals for load, by the flag of the limit.", ["limit"])
TASK_FAILURES = Counter("mmstitch_task_failures", "Exceptions in background tasks.", ["task"])
LOOP_LAG = Gauge("mmstitch_loop_lag_seconds", "How long a gateway's ready work waits for its turn.")


@cache
def load_gauges(name: str) -> tuple[Gauge, Gauge]:
    """What is in use under a load limit, and the limit."""
    return (
        Gauge(f"mmstitch_{name}", "In use now."),
        Gauge(f"mmstitch_{name}_limit", "The most that may be in use."),
    )
